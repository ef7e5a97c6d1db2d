"""Try a client's environment for mistakes that would train without an error, and wrongly.

Each trial makes the environment anew and closes it, so that two are never open at once, unless
the run steps copies.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any

from fedrac.config import Config
from fedrac.core.seeds import generator
from fedrac.federation.client.environments import Environments
from fedrac.federation.client.scaling import policy_in
from fedrac.federation.messages import Report, Task
from fedrac.population.arguments import environment_arguments
from fedrac.population.holdout import trainable
from fedrac.population.params import Params
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.layers import (
    compiling_warnings,
    is_one_per_process,
    remembers_by_design,
    used_state,
)
from fedrac.rollouts.randomness import next_draws
from fedrac.rollouts.replays import REPLAYS, SEED_CURE
from fedrac.rollouts.sharing import SHARES_STATE, is_disturbed
from fedrac.rollouts.simulator import make_for

SEED, OTHER_SEED = 7919, 104729
FEW_STEPS, SHARING_STEPS, MANY_STEPS = 8, 32, 256
SECONDS_FOR_ARGUMENTS = 10  # no further argument is tried after this
SCANNED_CLIENTS, TRIED_VALUES = 1000, 3

UNREPEATABLE = (
    "Its episodes ignore the seed: the same seed and actions gave different ones. So no run can "
    f"be repeated, and evaluations do not play the same episodes. {SEED_CURE}"
)
OWN_SEED = (
    "Its episodes ignore the seed: reset uses a seed of its own, so every rollout and evaluation "
    f"replays the same episode. {SEED_CURE}"
)


def probe(config: Config, environments: Environments, task: Task) -> Report:
    trials = _Trials(config, task, environments.clients[task.client])
    others = trainable(config.population, range(len(environments.clients)))
    idle = trials.idle([environments.clients[client] for client in others])
    about_seeds = tuple(trials.seed_warnings())
    about_copies = () if UNREPEATABLE in about_seeds else trials.copy_warnings()
    return task.answer(warnings=(*about_seeds, *about_copies, *idle))


class _Trials:
    def __init__(self, config: Config, task: Task, params: Params) -> None:
        self.config, self.client, self.params = config, task.client, params
        self.policy = policy_in(config, task, 0)
        self._states: list[dict[Any, bytes]] = []  # as made with the client's own arguments

    def seed_warnings(self) -> Iterator[str]:
        with self._opened(self.params) as simulator:
            self._states.append(used_state(simulator.env))
            yield from compiling_warnings(simulator.env)
            excused = remembers_by_design(simulator.env)
            first, *again = (self._trace(simulator, SEED, FEW_STEPS) for _ in range(3))
        with self._opened(self.params) as simulator:
            self._states.append(used_state(simulator.env))
            unused = next_draws(simulator.env)
            if self._trace(simulator, SEED, FEW_STEPS) != first:
                yield UNREPEATABLE
            elif any(trace != first for trace in again) and not excused:
                yield REPLAYS
            elif self._has_own_seed(simulator, next_draws(simulator.env) - unused):
                yield OWN_SEED

    def copy_warnings(self) -> Iterator[str]:
        if self.config.population.envs_per_client == 1:
            return
        noise = self.policy.noise(generator(0, "probe"), SHARING_STEPS)
        with suppress(Exception), self._opened(self.params) as one:  # training names any fault
            another = partial(self._opened, self.params)
            if not is_one_per_process(one.env) and is_disturbed(one, another, self.policy, noise):
                yield SHARES_STATE

    def _has_own_seed(self, simulator: GymSimulator, draws: set[int]) -> bool:
        """Unlike one fixed start, this leaves a generator in the same state under any seed."""
        self._trace(simulator, OTHER_SEED, FEW_STEPS)
        if draws.isdisjoint(next_draws(simulator.env)):
            return False
        one, other = (self._trace(simulator, seed, MANY_STEPS) for seed in (SEED, OTHER_SEED))
        return one == other

    def idle(self, clients: Sequence[Params]) -> Iterator[str]:
        """A warning for each argument whose other values change nothing that can be seen."""
        deadline = monotonic() + SECONDS_FOR_ARGUMENTS
        for name, variants in _variants(self.params, clients).items():
            if name == self.config.population.name_column:
                continue
            with suppress(Exception):  # a value that it refuses has changed something
                if monotonic() < deadline and all(map(self._seems_the_same, variants)):
                    yield (
                        f"The varied argument '{name}' seems to change nothing: with other values, "
                        f"{MANY_STEPS} steps were the same. Check its spelling, and that the "
                        "environment uses it. An attribute must be set on env.unwrapped."
                    )

    def _seems_the_same(self, params: Params) -> bool:
        """An argument may matter only late in an episode, so it is enough that it is used."""
        one, other = self._states
        with self._opened(params) as simulator:
            state = used_state(simulator.env)
            if any(one.get(key) == other.get(key) != state.get(key) for key in one | state):
                return False
            trace = self._trace(simulator, SEED, MANY_STEPS)
        with self._opened(self.params) as simulator:
            return trace == self._trace(simulator, SEED, MANY_STEPS)

    @contextmanager
    def _opened(self, params: Params) -> Iterator[GymSimulator]:
        arguments = environment_arguments(self.config, params)
        env, reseed = make_for(self.config, self.client, arguments)
        timeout, masks = self.config.population.timeout, self.config.uses_masks
        with closing(GymSimulator(env, timeout, reseed, masks)) as simulator:
            yield simulator

    def _trace(self, simulator: GymSimulator, seed: int, steps: int) -> list[bytes]:
        """All that happens from a reset on, with the same exploration each time."""
        simulator.start_over()
        noise = self.policy.noise(generator(0, "probe"), steps)
        return [part.tobytes() for part in simulator.collect(self.policy, noise, seed).steps]


def _variants(own: Params, clients: Sequence[Params]) -> dict[str, list[Params]]:
    """For each argument that differs between clients, `own` with a few of the others' values."""
    variants: dict[str, list[Params]] = {}
    for index in range(0, len(clients), -(-len(clients) // SCANNED_CLIENTS)):
        for name, value in clients[index].items():
            variant, found = own | {name: value}, variants.get(name, [])
            if variant != own and variant not in found and len(found) < TRIED_VALUES:
                variants[name] = [*found, variant]
    return variants
