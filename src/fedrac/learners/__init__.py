"""Fit networks to one rollout. Nothing here knows of federation."""
