"""Environments that are written in JAX, as pure functions."""
