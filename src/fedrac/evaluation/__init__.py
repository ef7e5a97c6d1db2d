"""Score a policy beside its references, and say whether a difference is more than luck."""
