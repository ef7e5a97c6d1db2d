"""The paper's Mountain Car: Gymnasium's, with a constant added to every action."""

from typing import Any

import gymnasium as gym
import numpy as np

from fedrac.core.errors import BadInput


class ShiftedMountainCar(gym.ActionWrapper):
    """Actions are unbounded. Clipped before the shift, a car with a shift beyond 1 could never
    push the other way. Gymnasium clips the force, and charges for the unclipped sum."""

    def __init__(self, shift: float = 0.0, render_mode: str | None = None) -> None:
        if type(shift) not in (int, float):
            raise BadInput(f"shift is {shift!r}, but it should be a number.")
        stock = gym.make(
            "MountainCarContinuous-v0", render_mode=render_mode, disable_env_checker=True
        )
        super().__init__(stock)
        self.action_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
        self.shift = shift

    def action(self, action: Any) -> Any:
        return action + self.shift
