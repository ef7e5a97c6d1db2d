"""PPO on one client's rollout. Nothing here knows of federation."""
