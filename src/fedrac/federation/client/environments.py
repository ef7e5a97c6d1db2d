"""The environments of the clients that one process runs, and all that stays between tasks."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from fedrac.config import Config
from fedrac.config.checks import Check, refusal
from fedrac.config.local import with_local_settings
from fedrac.core.arrays import Arrays, prefixed, under
from fedrac.core.errors import BadInput
from fedrac.core.plugins import is_built_in
from fedrac.core.seeds import generator, in_rollout, reset_seed
from fedrac.core.spaces import Spaces
from fedrac.federation.client.memory_check import check_memory
from fedrac.federation.client.scaling import policy_from
from fedrac.federation.start_tasks import Demonstrate
from fedrac.federation.tasks import (
    Collect,
    PolicyTask,
    RolloutTask,
    Task,
    Train,
)
from fedrac.learners.protocol import Fit, LocalUpdate
from fedrac.learners.registry import learner_class
from fedrac.logs.reading import read_log
from fedrac.mdp import MDP
from fedrac.models.policy import Policy
from fedrac.population.clients import Params
from fedrac.population.factory import returning_home
from fedrac.rollouts.controlled import open_controlled, open_shielded
from fedrac.rollouts.copies import Copies, Sharing, sharing_of
from fedrac.rollouts.demonstration import demonstration
from fedrac.rollouts.describe import describes
from fedrac.rollouts.disturbance import DISTURBANCE, collect_disturbed, with_fresh_noise
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.ongoing import EPISODE, Ongoing, to_an_episodes_end
from fedrac.rollouts.randomness import REPLAYS, Replays
from fedrac.rollouts.simulator import Simulator, open_simulator
from fedrac.rollouts.trajectory import Episode, Rollout
from fedrac.rollouts.twins import twinned
from fedrac.rollouts.wrappers import has_users_code, notify

TRAINING = (Train, Collect)
MOST_LOGS = 32  # that a process holds. Any other is read again
OUTLASTS = "An episode outlasts a whole rollout of ppo.steps, so its end would never be trained on."
NEVER_TRAINED = f"{OUTLASTS} Set population.keep_alive = true, or raise ppo.steps."
KEPT_ALIVE = (
    "Its environment is kept alive from round to round, as a new one for each rollout would only "
    "ever show its beginning. It restarts from a reset when the run is resumed."
)
ONE_COPY = (
    "Its copies share state, through a module or a class, so it steps one at a time. "
    "Keep all state on the instance to use population.envs_per_client."
)


@dataclass(frozen=True)
class Work:
    """A client's round, as it is held between exchanges."""

    received: Arrays  # the networks as the round began
    rollout: Rollout
    metrics: dict[str, float]  # the rollout's
    update: LocalUpdate
    whole_fits: dict[str, Fit] = field(default_factory=dict)  # of the networks averaged once


class Environments:
    """The environments of one process's clients, and what it holds between their tasks.

    A round's rollouts are held for its later tasks. If they are gone, they are collected again, to
    the same bits. An environment stays open with `keep_alive`, and wherever a new one for each
    rollout would only ever show its beginning.
    """

    def __init__(self, config: Config, clients: Sequence[Params]) -> None:
        self.config = config
        self.clients = clients
        self._alive: dict[int, Simulator] = {}
        self._directories: dict[int, Path] = {}  # where each of those was last working
        self._held: dict[tuple[int, int], Rollout] = {}
        self.work: dict[tuple[Any, ...], Work] = {}  # between a round's exchanges
        # Each client's latest demonstration, with the exploration that it had.
        self.demonstrations: dict[int, tuple[tuple[float, ...], Rollout | Work]] = {}
        self.usual_episodes: dict[int, list[Episode]] = {}  # its controller's, without noise
        self.controllers_rollouts: dict[tuple[int, int], Rollout] = {}  # the latest, for limits
        self._has_memory = False
        self._replays = Replays()
        self._is_users: dict[int, bool] = {}  # whether a client's environment has its own code
        self.kept_alive: set[int] = set()  # the clients that turned out to need it
        self._sharing: Sharing | None = None  # until it has been tried
        self.trial_steps = 0  # that this took, until a report has counted them
        self._logs: dict[int, Rollout | None] = {}  # the latest used comes last
        self.mdp = lru_cache(maxsize=64)(self._mdp)

    def open(self, task: Task) -> Simulator:
        """Return a new environment for the task's client. The caller closes it."""
        make = open_controlled if task.player == "controller" else open_shielded
        simulator = make(self.config, task.client, self.clients[task.client])
        if task.player != "controller" and task.client not in self._is_users:
            self._is_users[task.client] = has_users_code(getattr(simulator, "env", simulator))
        if isinstance(task, PolicyTask) and simulator.spaces != task.spaces:
            if isinstance(simulator, GymSimulator) and describes(task.spaces, simulator.env):
                simulator.use_spaces(task.spaces)
                return simulator
            simulator.close()
            difference = simulator.spaces.contrast(task.spaces)
            raise BadInput(f"Its spaces differ from the policy's: {difference}.")
        return simulator

    def open_copies(self, task: PolicyTask) -> Simulator:
        """Return `population.envs_per_client` new copies, or one if they would share state."""
        if self.config.population.envs_per_client == 1 or self._shares_state(task):
            return self.open(task)
        return Copies(self.open(task), self.config, task.client, self.clients[task.client])

    def rollout(self, task: RolloutTask, policy: Policy) -> Rollout:
        """Return the client's steps in the task's round.

        Only training moves on an environment that is kept alive.
        """
        key = task.round, task.client
        if key in self._held and not task.rollout_number:
            return self._held[key]
        ppo = with_local_settings(self.config, task.settings).ppo
        whose = (task.round, task.client)
        rng = generator(self.config.seed, in_rollout("action noise", task.rollout_number), *whose)
        seed = reset_seed(self.config.seed, in_rollout("rollout", task.rollout_number), *whose)

        def collect(simulator: Simulator, steps: int) -> Rollout:
            noise = policy.noise(rng, steps, ppo.noise_correlation)
            if strength := task.hyperparameters.get(DISTURBANCE):
                rollout = collect_disturbed(simulator, policy, noise, seed, strength, rng)
            else:
                rollout = simulator.collect(policy, noise, seed)
            numbers = policy.spaces.actions.stds
            if ppo.noise_correlation and numbers and policy.network.architecture.has_memory:
                return with_fresh_noise(rollout, noise[:, :numbers], ppo.noise_correlation)
            return rollout

        self.demonstrations.clear()
        if isinstance(task, TRAINING) and learner_class(self.config).carries_episodes_on:
            return self._finished(self._carried_on(task, policy, rng, seed), task)
        is_needed_again = not task.ends_round or self.config.diagnostics.due(task.round)
        is_held = isinstance(task, Train) and is_needed_again and not task.rollout_number
        if is_held:  # the last round's go first, so that two rounds are never in memory together
            self._held = {k: held for k, held in self._held.items() if k[0] == task.round}
        is_kept = self.config.population.keep_alive or task.client in self.kept_alive
        if task.keep_alive and not is_kept:
            is_kept = self._keep_alive(task, "ignored-seed", REPLAYS)
        if isinstance(task, TRAINING) and is_kept:
            self._check_memory(task)
            with self._living(task, self.open_copies) as simulator:
                rollout = self._finished(collect(simulator, self._steps_of(task)), task)
        else:
            rollout = self.afresh(task, collect, self.open_copies)
            rollout = self._checked_for_repeats(task, rollout, seed)
        if task.client in self.kept_alive:
            rollout = rollout.with_warning(KEPT_ALIVE)
        if self.config.population.envs_per_client > 1 and self._shares_state(task):
            rollout = rollout.with_warning(ONE_COPY)
        if is_held:
            self._held[key] = rollout
        return rollout

    def afresh(
        self,
        task: PolicyTask,
        collect: Callable[[Simulator, int], Rollout],
        make: Callable[[PolicyTask], Simulator],
    ) -> Rollout:
        """Return a rollout from a new environment, played once or as twins.

        Args:
            task: Says whose rollout it is, and how long.
            collect: Takes a number of steps in a simulator.
            make: Opens a simulator for `task`.
        """
        self._check_memory(task)
        length = self._steps_of(task)

        def finished(simulator: Simulator, steps: int) -> Rollout:
            return self._finished(collect(simulator, steps), task)

        if self.config.ppo.twins and not self.config.population.keep_alive:
            return twinned(partial(make, task), finished, length)
        with closing(make(task)) as simulator:
            return finished(simulator, length)

    def controllers_rollout(
        self, task: PolicyTask, exploration: Sequence[float], number: int = 0
    ) -> Rollout:
        """Return `ppo.steps` steps of the client's controller. Each `number` has other episodes."""
        policy = policy_from(self.config, task, 0)
        rng = generator(self.config.seed, "usual noise", number, task.client)
        seed = reset_seed(self.config.seed, "usual", number, task.client)
        steps = self.config.ppo.steps
        with closing(self.open(task.as_kind(Demonstrate))) as opened:
            simulator = cast(GymSimulator, opened)
            if len(exploration):
                rollout = demonstration(simulator, policy, exploration, rng, steps, seed)
            else:  # which works for any actions, and through any wrappers
                rollout = simulator.collect(policy, policy.noise(rng, steps), seed)
        return self._finished(rollout, task)

    def log(self, task: PolicyTask) -> Rollout | None:
        """Return the steps that the client has recorded, with its context, or None."""
        log = self.bare_log(task.client, task.spaces)
        return log and _with_context(log, task)

    def bare_log(self, client: int, spaces: Spaces) -> Rollout | None:
        """Return a client's log, or None if it has none. It is read only if it is not held."""
        if not self.config.logs.path:
            return None
        if client in self._logs:
            log = self._logs.pop(client)
        else:
            log = read_log(self.config, client, self.clients[client], spaces)
        self._logs = dict([*self._logs.items(), (client, log)][-MOST_LOGS:])
        return log

    def notes_on_episode(self, client: int) -> Arrays:
        """Return what the client's state must hold for its episode to go on, if it has one."""
        return prefixed(EPISODE, getattr(self._alive.get(client), "notes", {}))

    def close(self) -> None:
        while self._alive:
            client, simulator = self._alive.popitem()
            with suppress(Exception), returning_home():
                with suppress(OSError):
                    os.chdir(self._directories[client])
                simulator.close()

    def _steps_of(self, task: PolicyTask) -> int:
        return task.steps_in(with_local_settings(self.config, task.settings))

    def _carried_on(
        self, task: RolloutTask, policy: Policy, rng: np.random.Generator, seed: int
    ) -> Rollout:
        """Return steps that go on from the client's last, or whole episodes where none can wait."""
        is_machine = bool(self.config.site.folder)
        steps = self._steps_of(task)
        may_wait = self.config.population.keep_alive or not (
            is_machine or self._shares_state(task, even_if_declared=True)
        )
        if not may_wait:
            with closing(self.open(task)) as simulator:
                return to_an_episodes_end(cast(GymSimulator, simulator), policy, steps, rng, seed)
        self.kept_alive.add(task.client)
        with self._living(task, lambda _: Ongoing(cast(GymSimulator, self.open(task)))) as ongoing:
            if not is_machine:  # no seed brings a machine back
                ongoing.go_to(under(EPISODE, task.client_state), policy)
            return ongoing.collect(policy, policy.noise(rng, steps), seed)

    def _checked_for_repeats(self, task: PolicyTask, rollout: Rollout, seed: int) -> Rollout:
        """Keep the environment alive from now on, if new ones only ever show their beginning."""
        if not isinstance(task, TRAINING):
            return rollout
        if self.config.site.folder:  # elsewhere the probe finds this out, before round 1
            self._replays.add(task.client, seed, rollout)
            if self._replays.is_replaying(task.client):
                self._keep_alive(task, "ignored-seed", REPLAYS)
        if rollout.episodes or rollout.mdp:
            return rollout
        # The built-in environments are the same at any time of an episode.
        if not self._is_users[task.client]:
            return rollout.with_warning(NEVER_TRAINED)
        self._keep_alive(task, "long-episodes", OUTLASTS)
        return rollout

    def _keep_alive(self, task: PolicyTask, check: Check, problem: str) -> bool:
        """Keep the client's environment open between rounds, unless `check` is overruled."""
        if check in self.config.population.allow:
            return False
        if self.config.site.folder:  # only its owner may leave a machine running
            raise refusal(
                check,
                f"{problem} To let episodes carry on, where that is safe for the machine, "
                "set population.keep_alive = true.",
            )
        if self._shares_state(task, even_if_declared=True):
            raise refusal(
                check,
                f"{problem} It cannot be kept alive instead, as two of it in one process disturb "
                "each other. Keep all of its state on the instance.",
            )
        self.kept_alive.add(task.client)
        return True

    def _shares_state(self, task: PolicyTask, even_if_declared: bool = False) -> bool:
        """Return whether two of the environment disturb each other. This is tried only once."""
        population = self.config.population
        if "shared-state" in population.allow or is_built_in(population.env):
            return False
        if self._sharing is None:
            policy = policy_from(self.config, task, 0)
            self._sharing, steps = sharing_of(partial(self.open, task), policy)
            self.trial_steps += steps
        return self._sharing == "found" or (self._sharing == "declared" and even_if_declared)

    def _mdp(self, client: int) -> MDP | None:
        with closing(open_simulator(self.config, client, self.clients[client])) as simulator:
            return getattr(simulator, "mdp", None)

    def _check_memory(self, task: PolicyTask) -> None:
        if not self._has_memory:  # only once: later, that memory is in use
            check_memory(self.config, task.spaces)
            self._has_memory = True

    def _finished(self, rollout: Rollout, task: PolicyTask) -> Rollout:
        """Return `rollout` as a learner takes it: with its ends marked, and with its context."""
        steps = rollout.steps
        if not self.config.ppo.bootstrap_time_limits:
            steps.terminated[:] |= steps.truncated
        steps.truncated[[*rollout.breaks, -1]] = True  # only now, as these ends are no time limit
        return _with_context(rollout, task)

    @contextmanager
    def _living(self, task: PolicyTask, make: Callable[[PolicyTask], Any]) -> Iterator[Any]:
        kept = self._alive.pop(task.client, None)
        simulator = kept or make(task)
        try:
            if kept:
                os.chdir(self._directories[task.client])
                notify(simulator, "on_resume", self.config.population.timeout)
            yield simulator
            notify(simulator, "on_pause", self.config.population.timeout)
            self._directories[task.client] = Path.cwd()
            self._alive[task.client] = simulator  # not after an error: that one starts afresh
        finally:
            if task.client not in self._alive:
                simulator.close()


def _with_context(rollout: Rollout, task: PolicyTask) -> Rollout:
    if not task.context:
        return rollout
    inputs = task.spaces.told.encode(task.context)
    return rollout._replace(context=np.tile(inputs, (len(rollout.steps.rewards), 1)))
