"""What a client needs from its environment, and the fastest way to get it."""

from typing import Protocol

import numpy as np

from fedrac.config import Config
from fedrac.core.seeds import reset_seed
from fedrac.core.spaces import Spaces
from fedrac.envs.mountain_car import ShiftedMountainCar
from fedrac.envs.tabular import TabularEnv
from fedrac.models.policy import Policy
from fedrac.population.arguments import environment_arguments
from fedrac.population.factory import make_env
from fedrac.population.params import Params
from fedrac.rollouts.gym_simulator import GymSimulator, seed_global_generators
from fedrac.rollouts.solved import SolvedSimulator
from fedrac.rollouts.steps import Episode, Rollout
from fedrac.rollouts.watchdog import watch

CAR = "fedrac.envs.mountain_car:ShiftedMountainCar"
WALKERS = ("Hopper-v5", "HalfCheetah-v5")
LEAST_SECONDS_TO_MAKE = 30  # making the first environment also imports its libraries


class Simulator(Protocol):
    spaces: Spaces

    def collect(self, policy: Policy, noise: np.ndarray, seed: int) -> Rollout: ...

    def play(
        self, policy: Policy, seed: int, max_steps: int, rng: np.random.Generator | None
    ) -> Episode: ...

    def close(self) -> None: ...


def open_simulator(config: Config, client: int, params: Params) -> Simulator:
    population = config.population
    arguments = environment_arguments(config, params)
    if _is_plain_car(config, arguments):
        from fedrac.rollouts.compiled_car import CompiledCar

        return CompiledCar(**arguments)
    with watch(max(population.timeout, LEAST_SECONDS_TO_MAKE)):
        seed_global_generators(reset_seed(population.seed, "make", 0, client))
        env = make_env(config, arguments)
    if population.env in WALKERS:
        from fedrac.envs.robots import is_edit
        from fedrac.rollouts.walkers import RULES, Walker

        if all(map(is_edit, arguments)):  # any other argument changes Gymnasium's rules
            return Walker(env, RULES[str(population.env)])
    if isinstance(inner := getattr(env, "unwrapped", env), TabularEnv):
        return SolvedSimulator(env, inner.mdp, config.ppo.gamma, population.timeout)
    return GymSimulator(env, population.timeout)


def _is_plain_car(config: Config, arguments: Params) -> bool:
    return (
        config.population.env in (CAR, ShiftedMountainCar)
        and not config.population.keep_alive
        and all(key == "shift" and type(x) in (int, float) for key, x in arguments.items())
    )
