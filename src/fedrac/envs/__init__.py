"""Clients' environments: populations, rollouts and the paper's simulators."""
