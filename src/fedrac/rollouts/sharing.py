"""Find out whether two copies of an environment share state, as through a global simulator."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from fedrac.models.policy import Policy
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.randomness import seed_global_generators

SEED, OTHER_SEED = 1, 2
SHARES_STATE = (
    "Its copies share state: stepping one changed the episode of another, so the policy would "
    "learn from steps that mix them. Keep all state on the instance, and none in a module or a "
    "class, or set population.envs_per_client = 1."
)


def is_disturbed(
    one: GymSimulator,
    another: Callable[[], AbstractContextManager[GymSimulator]],
    policy: Policy,
    noise: np.ndarray,
) -> bool:
    """Whether `one` plays otherwise while a second copy steps too."""
    alone, again = (_trace(one, policy, noise, lambda: None) for _ in range(2))
    if alone != again:  # it remembers earlier episodes, so nothing can be told
        return False
    with another() as other:
        rows = iter(-noise)
        beside = _trace(one, policy, noise, lambda: other.collect(policy, [next(rows)], OTHER_SEED))
    return beside != alone


def _trace(
    simulator: GymSimulator, policy: Policy, noise: np.ndarray, meanwhile: Callable[[], object]
) -> list[bytes]:
    env: Any = simulator.env
    simulator.env = _Interrupted(env, meanwhile)  # type: ignore[assignment]
    simulator.start_over()
    try:  # a step at a time, as the other copy's step ends the watchdog's watch
        stretches = [simulator.collect(policy, [row], SEED).steps for row in noise]
    finally:
        simulator.env = env
    return [part.tobytes() for steps in stretches for part in steps]


class _Interrupted:
    """As in lockstep, the other copy steps before this one's result is read."""

    def __init__(self, env: Any, meanwhile: Callable[[], object]) -> None:
        self._env, self._meanwhile = env, meanwhile

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        self._meanwhile()
        seed_global_generators(SEED)  # copies may share these: they are only luck
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)
