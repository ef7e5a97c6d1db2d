"""Share a rollout's steps among several copies of a client's environment."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, takewhile
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.core.seeds import generator
from fedrac.models.policy import Policy
from fedrac.population.clients import Params
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.lockstep import Lockstep
from fedrac.rollouts.simulator import LEAST_SECONDS_TO_MAKE, Simulator, more_like, open_simulator
from fedrac.rollouts.trajectory import Episode, Rollout
from fedrac.rollouts.watchdog import watch
from fedrac.rollouts.wrappers import is_one_per_process, time_limit

TOO_LONG = (
    "Its episodes are too long for every copy to finish one, and the policy would never meet "
    "their ends. So it steps fewer copies than population.envs_per_client. "
    "Raise ppo.steps to use them all."
)
ONE_AT_A_TIME = "A process can run one of it at a time, so population.envs_per_client is not used."

# (policy, each copy's noise, each copy's seed) → each copy's rollout
Collector = Callable[[Policy, Sequence[np.ndarray], Sequence[int]], list[Rollout]]


class Copies:
    """A Simulator that is as wide as `population.envs_per_client`, if its episodes allow that.

    Copies begin afresh in each round, so each needs the steps for a whole episode. Without a time
    limit to say how many those are, the first episode is played alone, to see.
    """

    def __init__(self, first: Simulator, config: Config, client: int, params: Params) -> None:
        self.members: list[Any] = [first]
        self.spaces = first.spaces
        self.seeds_every_reset = False
        self._config = config
        self._client = client
        self._params = params
        self._collector: Collector | None = None
        self._width = 1
        self._warnings: tuple[str, ...] = ()

    def collect(self, policy: Policy, noise: np.ndarray, seed: int) -> Rollout:
        """Return the copies' steps, one copy's after another's. A second call carries on."""
        parts = [] if self._collector else self._begin(policy, noise, seed)
        noise = noise[sum(len(part.steps.rewards) for part in parts) :]
        if self._collector and len(noise):
            seeds = generator(seed, "copies").integers(2**31, size=self._width).tolist()
            parts += self._collector(policy, np.array_split(noise, self._width), seeds)
        return Rollout.joined(parts)._replace(warnings=self._warnings)

    def play(
        self, policy: Policy, seed: int, max_steps: int, rng: np.random.Generator | None
    ) -> Episode:
        return self.members[0].play(policy, seed, max_steps, rng)

    def close(self) -> None:
        with watch(self._config.population.timeout) as still_alive, ExitStack() as closing:
            for each in self.members:
                closing.callback(getattr(each.env, "close", lambda: None))
                closing.callback(still_alive)

    def _begin(self, policy: Policy, noise: np.ndarray, seed: int) -> list[Rollout]:
        """Choose the width and open the copies. It gives any steps that this took."""
        first: Any = self.members[0]
        population = self._config.population
        first.seeds_every_reset = self.seeds_every_reset
        limit = 1 if population.keep_alive else getattr(first, "limit", 0) or time_limit(first.env)
        length, pilot = (limit, []) if limit else _first_episode(first, policy, noise, seed)
        steps = len(noise) - length * len(pilot)
        self._width = max(1, min(population.envs_per_client, steps // length))
        if self._width < population.envs_per_client:
            self._warnings = (TOO_LONG,)
        if is_one_per_process(first.env):
            self._width = 1
            self._warnings = (ONE_AT_A_TIME,)
        self._collector = self._collector_for(first)
        return pilot

    def _collector_for(self, first: Any) -> Collector:
        if hasattr(first, "collect_each"):
            return first.collect_each
        is_plain = type(first) is GymSimulator and self._width > 1
        another = partial(more_like, first) if is_plain else open_simulator
        with watch(max(self._config.population.timeout, LEAST_SECONDS_TO_MAKE)) as still_alive:
            for _ in range(self._width - 1):
                still_alive()
                self.members.append(another(self._config, self._client, self._params))
                self.members[-1].seeds_every_reset = self.seeds_every_reset
        return Lockstep(self.members).collect_each if is_plain else partial(_in_turn, self.members)


def _first_episode(
    simulator: Any, policy: Policy, noise: np.ndarray, seed: int
) -> tuple[int, list[Rollout]]:
    """Play one episode, and return its length and any steps that are worth keeping."""
    if not isinstance(simulator, GymSimulator):
        return simulator.play(policy, seed, len(noise), np.random.default_rng(seed)).length, []
    rows = chain(noise[:1], takewhile(lambda _: simulator.age, noise[1:]))
    pilot = simulator.collect(policy, rows, seed)
    return len(pilot.steps.rewards), [pilot]


def _in_turn(
    members: Any, policy: Policy, noises: Sequence[np.ndarray], seeds: Sequence[int]
) -> list[Rollout]:
    return [each.collect(policy, *own) for each, *own in zip(members, noises, seeds, strict=True)]
