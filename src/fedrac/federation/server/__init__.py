"""The coordinator's half of Algorithm 1. It runs on NumPy."""
