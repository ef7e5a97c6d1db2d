"""Find out what a wrapper does by running a copy of it, without stepping the real environment."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

REPLACED_ON_INSTANCES = ("step", "reset", "close")  # by fedrac, with the real wrapper's methods


class Stepped(BaseException):
    """A stand-in was sent this action. No wrapper catches it, so its step ends there."""

    def __init__(self, action: Any) -> None:
        self.action = action


class StandIn(gym.Env):
    """Takes an environment's place under a copy of its wrapper.

    Args:
        real: The environment, whose spaces and other attributes it shows.
        script: The (observation, reward) pairs to give. Without it, `step` raises Stepped.
    """

    def __init__(self, real: Any, script: Iterator[tuple[Any, float]] | None = None) -> None:
        self._real = real
        self._script = script
        self.observation_space = real.observation_space
        self.action_space = real.action_space
        self.np_random = np.random.default_rng(0)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        assert self._script
        return next(self._script)[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        if not self._script:
            raise Stepped(action)
        return *next(self._script), False, False, {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = self._real.get_wrapper_attr(name)
        if self._script and callable(found):  # it could move a machine
            raise AttributeError(name)
        return found


def copy_of_wrapper(wrapper: Any, stand_in: StandIn) -> Any:
    """Return a copy of `wrapper` round `stand_in`. Raises if the wrapper cannot be copied."""
    copy = object.__new__(type(wrapper))
    replaced = {id(wrapper): copy, id(wrapper.env): stand_in, id(wrapper.unwrapped): stand_in}
    state = {name: x for name, x in vars(wrapper).items() if name not in REPLACED_ON_INSTANCES}
    vars(copy).update(deepcopy(state, replaced))
    return copy
