"""Refuse a wrapper that normalises by running statistics of its own.

Those start afresh in every rollout, differ between clients, and are not saved with the policy.
"""

from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

from fedrac.config import Config
from fedrac.config.checks import refusal
from fedrac.rollouts.action_wrappers import StandIn, copy_of_wrapper
from fedrac.rollouts.randomness import seed_global_generators
from fedrac.rollouts.wrappers import attributes_of, layers, wrappers_of

# What Gymnasium, Stable-Baselines3, Tianshou and others call a normaliser's running moments.
OBSERVATION_MOMENTS = {"obs_rms", "ob_rms"}
REWARD_MOMENTS = {"return_rms", "ret_rms"}
SCRIPTED_STEPS = 8

OBSERVATIONS = (
    "The wrapper {} normalises observations by statistics that start afresh in every rollout and "
    "are not saved, so the saved policy would be wrong on raw ones. Remove it: "
    "ppo.normalise_observations does this, and is saved with the policy."
)
REWARDS = (
    "The wrapper {} normalises rewards by statistics that start afresh in every rollout, so the "
    "returns would not be raw, and could not be compared. Remove it: ppo.normalise_rewards does "
    "this, and reports raw returns."
)


def refuse_known_normalisers(config: Config, env: Any) -> None:
    """Raise BadInput for a normaliser that its name or its attributes give away."""
    if "running-normaliser" in config.population.allow:
        return
    for layer in layers(env):
        if problem := _known_problem(layer):
            raise refusal("running-normaliser", problem.format(type(layer).__name__))


def refuse_hidden_normalisers(config: Config, env: Any) -> None:
    """Raise BadInput for a wrapper whose output depends on what it saw in earlier episodes."""
    if "running-normaliser" in config.population.allow:
        return
    for wrapper in wrappers_of(env):
        problem = None
        with suppress(Exception):  # a wrapper that cannot be run on its own is trusted
            problem = _measured_problem(wrapper)
        if problem:
            raise refusal("running-normaliser", problem.format(type(wrapper).__name__))


def _known_problem(layer: Any) -> str | None:
    name = type(layer).__name__
    held = attributes_of(layer)
    is_frozen = held.get("_update_running_mean") is False or held.get("training") is False
    if is_frozen:  # fixed means and scales are part of the task
        return None
    if OBSERVATION_MOMENTS & held.keys():
        return OBSERVATIONS
    if REWARD_MOMENTS & held.keys():
        return REWARDS
    holds_moments = any("RunningMeanStd" in type(value).__name__ for value in held.values())
    counts = any("count" in attribute or "running" in attribute for attribute in held)
    is_named_so = "normali" in name.lower() or "standardi" in name.lower()
    if holds_moments or (counts and is_named_so):
        return REWARDS if "Reward" in name else OBSERVATIONS
    return None


def _measured_problem(wrapper: gym.Wrapper) -> str | None:
    """Play the same episode through two copies of the wrapper, after different first episodes."""
    if type(wrapper).__module__.startswith("gymnasium."):
        return None
    observations, rewards = _second_episode(wrapper, first_seed=1)
    other_observations, other_rewards = _second_episode(wrapper, first_seed=2)
    if (observations, rewards) != _second_episode(wrapper, first_seed=1):
        return None  # it adds noise of its own
    if observations != other_observations:
        return OBSERVATIONS
    return REWARDS if rewards != other_rewards else None


def _second_episode(wrapper: gym.Wrapper, first_seed: int) -> tuple[list[bytes], list[float]]:
    """Return what a copy of the wrapper makes of a made-up episode that follows another one."""
    space = wrapper.env.observation_space
    script = iter([*_made_up_episode(space, first_seed), *_made_up_episode(space, 0)])
    copy = copy_of_wrapper(wrapper, StandIn(wrapper.env, script))
    actions = deepcopy(wrapper.action_space)
    for _ in range(2):
        seed_global_generators(0)
        actions.seed(0)
        copy.reset(seed=0)
        steps = [deepcopy(copy.step(actions.sample())) for _ in range(SCRIPTED_STEPS)]
    flat = [np.asarray(gym.spaces.flatten(wrapper.observation_space, step[0])) for step in steps]
    return [each.tobytes() for each in flat], [float(step[1]) for step in steps]


def _made_up_episode(space: gym.Space, seed: int) -> Iterator[tuple[Any, float]]:
    space = deepcopy(space)
    rng = np.random.default_rng(seed)
    space.seed(seed)
    for _ in range(1 + SCRIPTED_STEPS):
        yield space.sample(), rng.normal()
