"""Find out whether two copies of an environment share state, as through a global simulator."""

from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, Literal

import numpy as np

from fedrac.core.seeds import generator
from fedrac.models.policy import Policy
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.randomness import seed_global_generators
from fedrac.rollouts.simulator import Simulator
from fedrac.rollouts.wrappers import is_one_per_process

SEED = 1
OTHER_SEED = 2
STEPS = 32

Sharing = Literal["none", "found", "declared"]  # declared by metadata["one_per_process"]


def sharing_of(open_simulator: Callable[[], Simulator], policy: Policy) -> Sharing:
    """Return whether an environment plays otherwise while a second copy steps too."""
    noise = policy.noise(generator(0, "probe"), STEPS)
    with suppress(Exception), closing(open_simulator()) as one:  # training names any fault
        if not isinstance(one, GymSimulator):
            return "none"
        if is_one_per_process(one.env):
            return "declared"
        alone = _trace(one, policy, noise, lambda: None)
        if alone != _trace(one, policy, noise, lambda: None):
            return "none"  # its episodes do not repeat, so nothing can be told
        with closing(open_simulator()) as other:
            rows = iter(-noise[:, None])
            beside = _trace(
                one, policy, noise, lambda: other.collect(policy, next(rows), OTHER_SEED)
            )
        if beside != alone:
            return "found"
    return "none"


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
    """An environment in which, as in lockstep, another copy steps before its result is read."""

    def __init__(self, env: Any, meanwhile: Callable[[], object]) -> None:
        self._env = env
        self._meanwhile = meanwhile

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        self._meanwhile()
        seed_global_generators(SEED)  # copies may share these: they are only luck
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)
