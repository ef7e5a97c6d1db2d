"""The client's half of Algorithm 1."""
