"""Give each wrapper observations of its own, since many simulators refill one array."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import RecordEpisodeStatistics

from fedrac.envs.stock import MAKES_WRAPPERS
from fedrac.rollouts.layers import held_environments, layers

UNSEEING_STEPS = (gym.Wrapper.step, gym.ActionWrapper.step, gym.RewardWrapper.step)


def copy_observations_for_wrappers(env: Any) -> None:
    """Make every environment inside `env` hand a copy of each observation to its wrapper.

    A wrapper that keeps past observations, as a frame stack does, would otherwise keep one array
    many times. The methods are replaced on the instance, so that a wrapper's `env` stays the
    object that it was given.
    """
    for wrapper in layers(env):
        if _ignores_observations(wrapper):
            continue
        for inner in held_environments(wrapper):
            if isinstance(inner, gym.Env) and not isinstance(inner.step, _Copying):
                vars(inner).update(step=_Copying(inner.step), reset=_Copying(inner.reset))


def with_own_observation(result: Any) -> Any:
    """Return the result of a `reset` or a `step`, with a copy of its observation."""
    if not (isinstance(result, tuple | list) and result):
        return result  # the simulator says what is wrong with it
    observation, *rest = result
    is_numbers = isinstance(observation, np.ndarray) and observation.dtype != object
    return observation.copy() if is_numbers else deepcopy(observation), *rest


class _Copying:
    """Calls `reset` or `step`. Unlike a closure, it follows a deep copy of its environment."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.__wrapped__ = method

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return with_own_observation(self.__wrapped__(*arguments, **keywords))


def _ignores_observations(wrapper: Any) -> bool:
    kind = type(wrapper)
    if kind in (*MAKES_WRAPPERS, RecordEpisodeStatistics):
        return True
    return getattr(kind, "step", None) in UNSEEING_STEPS and kind.reset is gym.Wrapper.reset
