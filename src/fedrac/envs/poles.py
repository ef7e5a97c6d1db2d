"""CartPole with a pole of any length, which Gymnasium's takes no argument for."""

from typing import Any

import gymnasium as gym


def cart_pole(length: float = 0.5, render_mode: str | None = None) -> gym.Env:
    """Return Gymnasium's CartPole, with `length` for its attribute of that name."""
    env = gym.make("CartPole-v1", render_mode=render_mode, disable_env_checker=True)
    physics: Any = env.unwrapped
    physics.length, physics.polemass_length = length, physics.masspole * length
    return env
