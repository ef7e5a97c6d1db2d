"""The soft actor-critic: each client learns from its own replay buffer."""
