"""Find the mistakes in a user's environment that would let a run train wrongly."""
