"""Two ways to pass observations through a policy while its steps are collected."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from fedrac.config import Config
from fedrac.models.policy import Policy


class Actor(Protocol):
    """All that a collector knows of a policy's network."""

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        """Return the network's outputs, without noise. The next call may overwrite them.

        Args:
            observations: One flat, raw observation, or a row for each copy of an environment.
        """


# (the policy, how many copies it acts for or None for a single observation) → its actor
MakeActor = Callable[[Policy, int | None], Actor]


def actor_maker(config: Config) -> MakeActor:
    """Return the kernel's maker, or NumPy's if `ppo.fused` and `fast_paths` are both off."""
    uses_kernel = config.ppo.fused or config.population.fast_paths
    return kernel_actor if uses_kernel else plain_actor


def plain_actor(policy: Policy, copies: int | None = None) -> Actor:
    """Return an actor that uses only NumPy."""
    return lambda observations: policy.network(policy.normalise(observations))


def kernel_actor(policy: Policy, copies: int | None = None) -> Actor:
    """Return an actor that is compiled for this CPU, and agrees with the plain one to rounding.

    For one step at a time, NumPy's calls cost more than their arithmetic.
    """
    mean = policy.normalise.mean
    subtract = np.subtract
    centred, run, results = actor_kernel(policy, np.inf, copies or 1)
    if not copies:
        centred = centred[0]
        results = results[0]

    def outputs(observations: np.ndarray) -> np.ndarray:
        subtract(observations, mean, centred)
        run()
        return results

    return outputs


def actor_kernel(
    policy: Policy, sight: np.ndarray | float, copies: int
) -> tuple[np.ndarray, partial[None], np.ndarray]:
    """Return a place for observations less their mean, the call, and the place of its outputs.

    Args:
        policy: The policy to compile.
        sight: The limit at which each raw reading is clipped, either side of 0.
        copies: How many observations each call takes.
    """
    from fedrac.models import kernel  # imports llvmlite, which a run can do without

    network = policy.network
    normalise = policy.normalise
    limits = normalise(-sight), normalise(sight)
    return kernel.actor(network.layers, network.activation, copies, normalise.scale, *limits)
