"""Check what a client was given, and try its environment for mistakes that raise no error.

Each trial makes the environment anew and closes it, so that two are never open at once.
"""

import difflib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from time import monotonic
from typing import Any

import numpy as np

from fedrac.checks.logs import refuse_unlike_log
from fedrac.checks.normalisers import refuse_hidden_normalisers, refuse_known_normalisers
from fedrac.config import Config
from fedrac.config.checks import refusal
from fedrac.core.errors import BadInput
from fedrac.core.seeds import generator
from fedrac.federation.client.environments import Environments
from fedrac.federation.client.scaling import policy_from
from fedrac.federation.outcomes import Report
from fedrac.federation.tasks import Describe, PolicyTask, Probe
from fedrac.logs.reading import check_log
from fedrac.population.arguments import check_arguments, environment_arguments
from fedrac.population.clients import Params, trainable
from fedrac.population.controller import CONTROLLER, GUARD
from fedrac.population.factory import argument_names
from fedrac.rollouts.controlled import open_with_arguments
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.randomness import SEED_CURE, next_draws, seed_global_generators
from fedrac.rollouts.trajectory import Rollout
from fedrac.rollouts.watchdog import watch
from fedrac.rollouts.wrappers import compiling_warnings, remembers_by_design, used_state

NO_CONTROLLER = (
    "This run starts from a controller (federation.start), and there is none. "
    "Name it as module:callable, with population.controller."
)

SEED = 7919
OTHER_SEED = 104729
FEW_STEPS = 8
MANY_STEPS = 256
STARTS = 12  # episodes whose first observations are compared
DISTINCT_STARTS = 6  # so many in the same order are more than luck
SECONDS_FOR_ARGUMENTS = 10  # no further argument is tried after this
SCANNED_CLIENTS = 1000
TRIED_VALUES = 3
MISSPELT = 0.75  # how alike two names must be, from 0 to 1

UNREPEATABLE = (
    "Its episodes never repeat: the same seed and actions gave different ones. It trains all the "
    f"same, but no run can be repeated, and evaluations do not play the same episodes. {SEED_CURE}"
)
FIRST_EPISODES = (
    "Its episodes ignore the seed and follow from those before them, so every evaluation plays "
    f"only the first ones. {SEED_CURE}"
)
OWN_SEED = (
    "Its episodes ignore the seed: reset uses a seed of its own, so every rollout and evaluation "
    f"would replay the same episode. {SEED_CURE}"
)


def describe_client(config: Config, environments: Environments, task: Describe) -> Report:
    """Report the environment's spaces, or raise BadInput if what the client has is unusable."""
    check_arguments(config, environments.clients[task.client])
    if config.population.controller:  # so that one which cannot be made is refused at once
        CONTROLLER.maker(config, environments.clients[task.client])()
    elif config.starts_from == "controller" and not config.site.folder:
        raise BadInput(NO_CONTROLLER)
    if config.safety.guard:
        GUARD.maker(config, environments.clients[task.client])()
    with closing(environments.open(task)) as simulator:
        refuse_known_normalisers(config, getattr(simulator, "env", None))
        check_log(config, task.client, environments.clients[task.client], simulator.spaces)
        # A site is never probed, so it reads its log and compares the two now.
        log = environments.bare_log(task.client, simulator.spaces) if config.site.folder else None
        if log and config.federation.rounds and isinstance(simulator, GymSimulator):
            refuse_unlike_log(config, simulator, log, SEED)
        return task.answer(spaces=simulator.spaces)


def probe(config: Config, environments: Environments, task: Probe) -> Report:
    """Raise BadInput for a mistake that cannot be put right.

    The report is `kept_alive` if every client's environment has to be.
    """
    trials = _Trials(config, task, environments.clients[task.client])
    if task.only_repeats:
        unrepeatable = () if trials.repeats() else (UNREPEATABLE,)
        return task.answer(warnings=unrepeatable, trial_steps=trials.steps)
    if log := environments.log(task):
        trials.compare_with(log)
    warnings = tuple(trials.seed_warnings())
    if "unused-argument" not in config.population.allow:
        others = trainable(config.population, range(len(environments.clients)))
        trials.refuse_unused_arguments([environments.clients[client] for client in others])
        trials.refuse_misspelt_arguments()
    must_live = FIRST_EPISODES in warnings
    return task.answer(warnings=warnings, kept_alive=must_live, trial_steps=trials.steps)


class _Trials:
    def __init__(self, config: Config, task: PolicyTask, params: Params) -> None:
        self.config = config
        self.client = task.client
        self.params = params
        self.arguments = environment_arguments(config, params)
        self.policy = policy_from(config, task, 0)
        self.steps = 0  # taken so far
        self._states: list[dict[Any, bytes]] = []  # as made with the client's own arguments

    def repeats(self) -> bool:
        """Return whether two new environments give the same steps for one seed."""
        traces = []
        for _ in range(2):
            with self._opened(self.arguments) as simulator:
                traces.append(self._trace(simulator, SEED, FEW_STEPS))
        return traces[0] == traces[1]

    def compare_with(self, log: Rollout) -> None:
        with self._opened(self.arguments) as simulator:
            refuse_unlike_log(self.config, simulator, log, SEED)

    def seed_warnings(self) -> Iterator[str]:
        allowed = self.config.population.allow
        with self._opened(self.arguments) as simulator:
            self._states.append(used_state(simulator.env))
            yield from compiling_warnings(simulator.env)
            excused = remembers_by_design(simulator.env) or "running-normaliser" in allowed
            first, *again = (self._trace(simulator, SEED, FEW_STEPS) for _ in range(3))
            refuse_hidden_normalisers(self.config, simulator.env)
        with self._opened(self.arguments) as simulator:
            self._states.append(used_state(simulator.env))
            unused = next_draws(simulator.env)
            repeats = self._trace(simulator, SEED, FEW_STEPS) == first
            remembers = repeats and any(trace != first for trace in again) and not excused
            draws = next_draws(simulator.env) - unused
            has_own_seed = repeats and not remembers and self._has_own_seed(simulator, draws)
        if "ignored-seed" in allowed:
            return
        if has_own_seed:
            raise refusal("ignored-seed", OWN_SEED)
        if remembers or self._starts_in_one_sequence():
            yield FIRST_EPISODES
        elif not repeats:
            yield UNREPEATABLE

    def _starts_in_one_sequence(self) -> bool:
        """Return whether a reading has the same first values under any seed, as a date has."""
        one = self._starts(SEED)
        other = self._starts(OTHER_SEED)
        same = one[:, (one == other).all(axis=0)]
        return len(np.unique(same, axis=0)) >= DISTINCT_STARTS

    def _starts(self, seed: int) -> np.ndarray:
        """Return the first observations of a new environment's first episodes."""
        with self._opened(self.arguments) as simulator, watch(simulator.timeout) as still_alive:
            seed_global_generators(seed)
            starts = [simulator.reset(seed)]
            while len(starts) < STARTS:
                still_alive()
                starts.append(simulator.reset())
        return np.array(starts)

    def _has_own_seed(self, simulator: GymSimulator, draws: set[int]) -> bool:
        """Unlike one fixed start, this leaves a generator in the same state under any seed."""
        self._trace(simulator, OTHER_SEED, FEW_STEPS)
        if draws.isdisjoint(next_draws(simulator.env)):
            return False
        one, other = (self._trace(simulator, seed, MANY_STEPS) for seed in (SEED, OTHER_SEED))
        return one == other

    def refuse_unused_arguments(self, clients: Sequence[Params]) -> None:
        """Raise BadInput for an argument whose other values change nothing that can be seen."""
        deadline = monotonic() + SECONDS_FOR_ARGUMENTS
        spared = {self.config.population.name_column}
        for rule in (CONTROLLER, GUARD):
            spared.update(rule.arguments(self.config, self.params))
        for name, variants in _variants(self.params, clients).items():
            is_only_told = name in self.config.population.context and not self._nearest_name(name)
            if name in spared or is_only_told or monotonic() > deadline:
                continue
            if all(self._seems_the_same(environment_arguments(self.config, v)) for v in variants):
                raise refusal(
                    "unused-argument",
                    f"The varied argument '{name}' changes nothing: with other values, "
                    f"{MANY_STEPS} steps were the same, so the clients would not differ in it. "
                    f"{self._nearest_name(name)}Check that the environment uses it. An attribute "
                    "must be set on env.unwrapped.",
                )

    def refuse_misspelt_arguments(self) -> None:
        """Raise BadInput for a near miss of a name, which the environment's **kwargs swallow."""
        for name in self.arguments:
            without = {key: value for key, value in self.arguments.items() if key != name}
            if (hint := self._nearest_name(name)) and self._seems_the_same(without):
                raise refusal(
                    "unused-argument", f"The argument '{name}' changes nothing. {hint}".strip()
                )

    def _nearest_name(self, name: str) -> str:
        named, _ = argument_names(self.config)
        unset = [each for each in named if each not in self.arguments]
        close = difflib.get_close_matches(name, unset, n=1, cutoff=MISSPELT)
        return f"Did you mean '{close[0]}'? " if close and name not in named else ""

    def _seems_the_same(self, arguments: Params) -> bool:
        """Return whether `arguments` change nothing. One that is read may matter only later."""
        one, other = self._states
        with suppress(Exception):  # a value that it refuses has changed something
            with self._opened(arguments) as simulator:
                state = used_state(simulator.env)
                if any(one.get(key) == other.get(key) != state.get(key) for key in one | state):
                    return False
                trace = self._trace(simulator, SEED, MANY_STEPS)
            with self._opened(self.arguments) as simulator:
                return trace == self._trace(simulator, SEED, MANY_STEPS)
        return False

    @contextmanager
    def _opened(self, arguments: Params) -> Iterator[GymSimulator]:
        simulator = open_with_arguments(self.config, self.client, self.params, arguments)
        with closing(simulator):
            yield simulator

    def _trace(self, simulator: GymSimulator, seed: int, steps: int) -> list[bytes]:
        """Return all that happens from a reset on, with the same exploration each time."""
        simulator.use_spaces(replace(simulator.spaces, observation=self.policy.spaces.observation))
        simulator.start_over()
        self.steps += steps
        noise = self.policy.noise(generator(0, "probe"), steps)
        return simulator.collect(self.policy, noise, seed).as_bytes()


def _variants(own: Params, clients: Sequence[Params]) -> dict[str, list[Params]]:
    """Return `own` with a few of the others' values, for each argument that differs."""
    variants: dict[str, list[Params]] = {}
    for index in range(0, len(clients), -(-len(clients) // SCANNED_CLIENTS)):
        for name, value in clients[index].items():
            variant = own | {name: value}
            found = variants.get(name, [])
            if variant != own and variant not in found and len(found) < TRIED_VALUES:
                variants[name] = [*found, variant]
    return variants
