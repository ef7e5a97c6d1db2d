"""What a client needs from its environment, and the fastest way to get it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

import gymnasium as gym
import numpy as np

from fedrac.config import Config
from fedrac.core.errors import BadInput
from fedrac.core.seeds import reset_seed
from fedrac.core.spaces import Spaces
from fedrac.envs.stock import is_stock, unwrapped_limit
from fedrac.models.policy import Policy
from fedrac.population.arguments import environment_arguments
from fedrac.population.clients import Params
from fedrac.population.factory import argument_names, find_creator, find_wrappers, make_env
from fedrac.rollouts import hardware_guard
from fedrac.rollouts.action_masks import has_action_masks
from fedrac.rollouts.action_wrappers import with_hidden_bounds
from fedrac.rollouts.actors import actor_maker
from fedrac.rollouts.describe import check_kind, describe, with_images
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.randomness import global_state, reseeder, seed_global_generators
from fedrac.rollouts.safe_simulator import SafeSimulator
from fedrac.rollouts.solved import SolvedSimulator, TabularSimulator, own_mdp
from fedrac.rollouts.trajectory import Episode, Rollout
from fedrac.rollouts.watchdog import watch
from fedrac.rollouts.wrappers import copy_observations_for_wrappers

WALKERS = {
    "Hopper-v5": "gymnasium.envs.mujoco.hopper_v5:HopperEnv",
    "HalfCheetah-v5": "gymnasium.envs.mujoco.half_cheetah_v5:HalfCheetahEnv",
}
LEAST_SECONDS_TO_MAKE = 30  # making the first environment also imports its libraries

OnBare = Callable[[gym.Env], None]  # see `make_env`


class Simulator(Protocol):
    """Runs a policy in one client's environment."""

    spaces: Spaces

    def collect(self, policy: Policy, noise: np.ndarray, seed: int) -> Rollout:
        """Take a step for each row of `noise`, from a reset with `seed`.

        The noise is added to the network's outputs. A second call carries on from the first,
        and so does the network's memory.
        """

    def play(
        self, policy: Policy, seed: int, max_steps: int, rng: np.random.Generator | None
    ) -> Episode:
        """Play one episode of at most `max_steps`. With an `rng`, its actions are sampled."""

    def close(self) -> None:
        """Close the environment."""


def open_simulator(
    config: Config, client: int, params: Params, on_bare: OnBare | None = None
) -> Simulator:
    """Make a client's environment, on a fast path only if that plays the same episodes."""
    population = config.population
    arguments = environment_arguments(config, params)
    is_watched = _is_watched(config)
    # SAC's time goes into its updates, and it must be able to stop and go on in any episode.
    has_fast_paths = population.fast_paths and not (
        config.network.module or config.uses_sac or is_watched
    )
    is_perceptron = has_fast_paths and not config.network.memory
    env, reseed = make_for(config, client, arguments, on_bare)
    try:
        check_kind(env)
        if is_perceptron and not population.wrappers and _is_plain_walker(config, arguments):
            from fedrac.rollouts.walkers import RULES, Walker

            return Walker(env, RULES[str(population.env)])
        spaces = with_images(describe(env), env) if config.encodes_images else describe(env)
        if has_fast_paths and _may_be_in_jax(env) and not spaces.images:
            from fedrac.rollouts.compiled import compiled_simulator

            if compiled := compiled_simulator(env, population.timeout, config.uses_masks):
                return compiled
        mdp = None if is_watched else own_mdp(env)
        if mdp and not (config.uses_masks and has_action_masks(env)):
            kind = SolvedSimulator if is_perceptron else TabularSimulator
            return kind(env, mdp, config.ppo.gamma, population.timeout, actor_maker(config))
        return gym_simulator(config, env, reseed, with_hidden_bounds(spaces, env))
    except BadInput:
        with suppress(Exception), watch(population.timeout):
            env.close()
        raise


def gym_simulator(
    config: Config, env: gym.Env, reseed: Callable[[int], None] | None, spaces: Spaces | None = None
) -> GymSimulator:
    """Return a simulator that calls `env.step`, with the run's timeout, masks and actor."""
    timeout = config.population.timeout
    kind = SafeSimulator if _is_watched(config) else GymSimulator
    simulator = kind(env, timeout, reseed, config.uses_masks, spaces, actor_maker(config))
    if isinstance(simulator, SafeSimulator):
        simulator.limited = config.safety.limited
    return simulator


def _is_watched(config: Config) -> bool:
    """Return whether the safety settings need a look at every step."""
    return config.is_shielded or bool(config.safety.limits)


def make_for(
    config: Config, client: int, arguments: Params, on_bare: OnBare | None = None
) -> tuple[gym.Env, Callable[[int], None] | None]:
    """Return a client's environment, and what seeds any generators that it drew as it was made."""
    with watch(max(config.population.timeout, LEAST_SECONDS_TO_MAKE)):
        argument_names(config)  # imports first: they may draw, but only once in a process
        find_wrappers(config)
        seed_global_generators(reset_seed(config.population.seed, "make", 0, client))
        before = global_state()
        env = _opened(config, arguments, on_bare)
    return env, None if global_state() == before else reseeder(env)


def more_like(one: GymSimulator, config: Config, client: int, params: Params) -> GymSimulator:
    """Make another copy of a client's environment, without the checks that `one` has passed."""
    arguments = environment_arguments(config, params)
    reseed = None
    if one.reseed:
        env, reseed = make_for(config, client, arguments)
    else:
        env = _opened(config, arguments)
    return gym_simulator(config, env, reseed, one.spaces)


def _opened(config: Config, arguments: Params, on_bare: OnBare | None = None) -> gym.Env:
    env: gym.Env = hardware_guard.opened(partial(make_env, config, arguments, on_bare))
    copy_observations_for_wrappers(env)
    return env


def _may_be_in_jax(env: gym.Env) -> bool:
    inner, _ = unwrapped_limit(env)
    return hasattr(type(inner), "jax_rules") or hasattr(inner, "func_env")


def _is_plain_walker(config: Config, arguments: Params) -> bool:
    name = config.population.env
    if not (isinstance(name, str) and name in WALKERS):
        return False
    from fedrac.envs.robots import is_edit, mujoco_library

    keeps_rules = all(map(is_edit, arguments))
    return (
        keeps_rules
        and bool(mujoco_library())
        and is_stock(find_creator(config), WALKERS[name], 1000)
    )
