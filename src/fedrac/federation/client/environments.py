"""The environments of the clients that one process runs, and all that stays between tasks."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache, partial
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
from fedrac.population.directory import returning_home
from fedrac.population.params import Params
from fedrac.rollouts.controlled import open_controlled
from fedrac.rollouts.copies import Copies
from fedrac.rollouts.describe import describe
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.pauses import notify
from fedrac.rollouts.replays import Replays
from fedrac.rollouts.simulator import Simulator, open_simulator
from fedrac.rollouts.steps import Rollout, Steps
from fedrac.rollouts.twins import twinned

Work = tuple[Rollout, dict[str, float], LocalUpdate]  # with the rollout's metrics


class Environments:
    """A round's rollouts are held for its later tasks, and are collected again, to the same
    bits, if they are gone. With `keep_alive`, the environments stay too."""

    def __init__(self, config: Config, clients: Sequence[Params]) -> None:
        self.config, self.clients = config, clients
        self._alive: dict[int, Simulator] = {}
        self._directories: dict[int, str] = {}  # where each of those was last working
        self._held: dict[tuple[int, int], Rollout] = {}
        self.work: dict[tuple[Any, ...], Work] = {}  # between a round's turns
        self.demonstrations: dict[int, tuple[tuple[float, ...], Any]] = {}  # and how they explored
        self._has_room = False
        self.replays = Replays()
        self.mdp = lru_cache(maxsize=64)(self._mdp)

    def open(self, task: Task) -> Simulator:
        """A new environment for the task's client, which the caller closes."""
        make = open_controlled if task.player == "controller" else open_simulator
        simulator = make(self.config, task.client, self.clients[task.client])
        if task.spaces and simulator.spaces != task.spaces:
            if isinstance(simulator, GymSimulator) and describe(simulator.env) == task.spaces:
                simulator.spaces = task.spaces  # it was trained with a wrapper's wider bounds
                return simulator
            simulator.close()
            difference = simulator.spaces.contrast(task.spaces)
            raise BadInput(f"Its spaces differ from the policy's: {difference}.")
        return simulator

    def open_copies(self, task: Task) -> Simulator:
        """The same, as wide as `population.envs_per_client`."""
        first = self.open(task)
        if self.config.population.envs_per_client == 1:
            return first
        return Copies(first, self.config, task.client, self.clients[task.client])

    def rollout(self, task: Task, policy: Policy) -> Rollout:
        """The client's steps in the task's round. Only training moves a living environment on."""
        key = task.round, task.client
        if key in self._held:
            return self._held[key]
        ppo, whose = with_local_settings(self.config, task.settings).ppo, (task.round, task.client)
        rng = generator(self.config.seed, "action noise", *whose)
        seed = reset_seed(self.config.seed, "rollout", *whose)

        def collect(simulator: Simulator, steps: int) -> Rollout:
            return simulator.collect(policy, policy.noise(rng, steps, ppo.noise_correlation), seed)

        self.demonstrations.clear()
        if task.kind == "train" and self.config.population.keep_alive:
            self._check_room(task)
            with self._living(task) as simulator:
                rollout = self._finished(collect(simulator, ppo.steps), task)
        else:
            rollout = self.afresh(task, collect, self.open_copies)
        if not self.config.population.keep_alive:
            played = len(rollout.steps.rewards) // (1 if rollout.twins is None else 2)
            self.replays.add(task.client, seed, Steps(*(part[:played] for part in rollout.steps)))
        if task.kind == "train" and (not task.last or self.config.diagnostics.due(task.round)):
            self._held = {k: held for k, held in self._held.items() if k[0] == task.round}
            self._held[key] = rollout
        return rollout

    def afresh(
        self,
        task: Task,
        collect: Callable[[Simulator, int], Rollout],
        make: Callable[[Task], Simulator],
    ) -> Rollout:
        """What `collect` gives in a new environment, for a number of steps: once, or as twins."""
        self._check_room(task)
        ppo = with_local_settings(self.config, task.settings).ppo

        def finished(simulator: Simulator, steps: int) -> Rollout:
            return self._finished(collect(simulator, steps), task)

        if ppo.twins and not self.config.population.keep_alive:
            return twinned(partial(make, task), finished, ppo.steps)
        with closing(make(task)) as simulator:
            return finished(simulator, ppo.steps)

    def close(self) -> None:
        while self._alive:
            client, simulator = self._alive.popitem()
            with suppress(Exception), returning_home():
                with suppress(OSError):
                    os.chdir(self._directories[client])
                simulator.close()

    def _mdp(self, client: int) -> MDP | None:
        with closing(open_simulator(self.config, client, self.clients[client])) as simulator:
            return getattr(simulator, "mdp", None)

    def _check_room(self, task: Task) -> None:
        if task.spaces and not self._has_room:  # only once: later, that memory is in use
            check_room(self.config, task.spaces)
            self._has_room = True

    def _finished(self, rollout: Rollout, task: Task) -> Rollout:
        """As a learner takes it: with its ends marked, and with its context."""
        steps = rollout.steps
        if not self.config.ppo.bootstrap_time_limits:
            steps.terminated[:] |= steps.truncated
        steps.truncated[[*rollout.breaks, -1]] = True  # only now, as these ends are no time limit
        if not (task.spaces and task.context):
            return rollout
        inputs = task.spaces.told.encode(task.context)
        return rollout._replace(context=np.tile(inputs, (len(steps.rewards), 1)))

    @contextmanager
    def _living(self, task: Task) -> Iterator[Simulator]:
        kept = self._alive.pop(task.client, None)
        simulator = kept or self.open_copies(task)
        try:
            if kept:
                os.chdir(self._directories[task.client])
                notify(simulator, "on_resume", self.config.population.timeout)
            yield simulator
            notify(simulator, "on_pause", self.config.population.timeout)
            self._directories[task.client] = os.getcwd()
            self._alive[task.client] = simulator  # not after an error: that one starts afresh
        finally:
            if task.client not in self._alive:
                simulator.close()
