"""The paper's Mountain Car: Gymnasium's, with a constant added to every action."""

from numbers import Real
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import Continuous_MountainCarEnv

from fedrac.core.errors import BadInput
from fedrac.envs.stock import is_unchanged, unwrapped_limit

if TYPE_CHECKING:
    from fedrac.envs.functional.rules import Rules

CONSTANTS = (
    *("power", "max_speed", "min_action", "max_action"),
    *("min_position", "max_position", "goal_position", "goal_velocity"),
)


class ShiftedMountainCar(gym.ActionWrapper):
    """Actions are unbounded. Clipped before the shift, a car with a shift beyond 1 could never
    push the other way. Gymnasium clips the force, and charges for the unclipped sum."""

    def __init__(self, shift: float = 0.0, render_mode: str | None = None) -> None:
        if isinstance(shift, bool) or not isinstance(shift, Real):
            raise BadInput(f"shift is {shift!r}, but it should be a number.")
        stock = gym.make(
            "MountainCarContinuous-v0", render_mode=render_mode, disable_env_checker=True
        )
        super().__init__(stock)
        self.action_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
        self.shift: float = float(shift)  # a NumPy double would make every action a double

    def action(self, action: Any) -> Any:
        return action + self.shift

    def jax_rules(self) -> "Rules | None":
        """Return the same car as pure functions, or None if someone has changed what it does."""
        from fedrac.envs.functional.car import FunctionalCar
        from fedrac.envs.functional.rules import FuncEnvRules

        car, limit = unwrapped_limit(self.env)
        is_stock = type(car) is Continuous_MountainCarEnv and is_unchanged(car, ("reset", "step"))
        if not (is_stock and is_unchanged(self, ["action"])):
            return None
        constants = {name: float(getattr(car, name)) for name in CONSTANTS}
        return FuncEnvRules(FunctionalCar(constants | {"shift": float(self.shift)}), limit=limit)
