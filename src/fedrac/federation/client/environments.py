"""The environments of the clients that one process runs, and all that stays between tasks."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.core.errors import BadInput
from fedrac.core.seeds import generator, reset_seed
from fedrac.federation.client.room import check_room
from fedrac.federation.messages import Task, with_local_settings
from fedrac.learners.protocol import LocalUpdate
from fedrac.mdp import MDP
from fedrac.models.policy import Policy
from fedrac.population.params import Params
from fedrac.rollouts.pauses import notify
from fedrac.rollouts.replays import Replays
from fedrac.rollouts.simulator import Simulator, open_simulator
from fedrac.rollouts.steps import Rollout

Work = tuple[Rollout, LocalUpdate]


class Environments:
    """A round's rollouts are held for its later tasks, and are collected again, to the same
    bits, if they are gone. With `keep_alive`, the environments stay too."""

    def __init__(self, config: Config, clients: Sequence[Params]) -> None:
        self.config, self.clients = config, clients
        self._alive: dict[int, Simulator] = {}
        self._held: dict[tuple[int, int], Rollout] = {}
        self.work: dict[tuple[Any, ...], Work] = {}  # between a round's turns
        self._has_room = False
        self.replays = Replays()
        self.mdp = lru_cache(maxsize=64)(self._mdp)

    def open(self, task: Task) -> Simulator:
        """A new environment for the task's client, which the caller closes."""
        simulator = open_simulator(self.config, task.client, self.clients[task.client])
        if task.spaces and simulator.spaces != task.spaces:
            simulator.close()
            difference = simulator.spaces.contrast(task.spaces)
            raise BadInput(f"Its spaces differ from the policy's: {difference}.")
        return simulator

    def rollout(self, task: Task, policy: Policy) -> Rollout:
        """The client's steps in the task's round. Only training moves a living environment on."""
        key = task.round, task.client
        if key in self._held:
            return self._held[key]
        if not self._has_room:  # only once: later, the memory that was counted on is in use
            check_room(self.config, policy.spaces)
            self._has_room = True
        with self._living(task) if task.kind == "train" else closing(self.open(task)) as simulator:
            rollout = self._collect(simulator, policy, task)
        if task.kind == "train" and (not task.last or self.config.diagnostics.due(task.round)):
            self._held = {k: held for k, held in self._held.items() if k[0] == task.round}
            self._held[key] = rollout
        return rollout

    def close(self) -> None:
        while self._alive:
            with suppress(Exception):
                self._alive.popitem()[1].close()

    def _mdp(self, client: int) -> MDP | None:
        with closing(open_simulator(self.config, client, self.clients[client])) as simulator:
            return getattr(simulator, "mdp", None)

    def _collect(self, simulator: Simulator, policy: Policy, task: Task) -> Rollout:
        ppo, whose = with_local_settings(self.config, task.settings).ppo, (task.round, task.client)
        rng = generator(self.config.seed, "action noise", *whose)
        noise = policy.noise(rng, ppo.steps, ppo.noise_correlation)
        seed = reset_seed(self.config.seed, "rollout", *whose)
        rollout = simulator.collect(policy, noise, seed)
        if not ppo.bootstrap_time_limits:
            rollout.steps.terminated[:] |= rollout.steps.truncated
        rollout.steps.truncated[-1] = True  # only now, as the rollout's end is no time limit
        if not self.config.population.keep_alive:
            self.replays.add(task.client, seed, rollout.steps)
        if task.context:
            inputs = policy.spaces.told.encode(task.context)
            rollout = rollout._replace(context=np.tile(inputs, (len(noise), 1)))
        return rollout

    @contextmanager
    def _living(self, task: Task) -> Iterator[Simulator]:
        kept = self._alive.pop(task.client, None)
        simulator = kept or self.open(task)
        try:
            if kept:
                notify(simulator, "on_resume", self.config.population.timeout)
            yield simulator
            if self.config.population.keep_alive:  # not after an error: that one starts afresh
                notify(simulator, "on_pause", self.config.population.timeout)
                self._alive[task.client] = simulator
        finally:
            if task.client not in self._alive:
                simulator.close()
