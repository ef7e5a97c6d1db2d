"""The Actor protocol, and the quick way to pass observations through a perceptron."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np

from fedrac.config import Config
from fedrac.models.built_in import built_in_of
from fedrac.models.perceptron import BuiltIn, Perceptron
from fedrac.models.policy import PlainActor, Policy


class Actor(Protocol):
    """How a simulator that steps in Python calls a policy. It holds the network's memory.

    The fast paths for JAX and the two robots compile the network into their own loops instead.

    Attributes:
        state: The network's, from which a later actor can go on.
    """

    state: Any

    def step(self, readings: np.ndarray, resets: Any, pixels: Any = None) -> np.ndarray:
        """Return the network's outputs, without noise. The next call may overwrite them.

        Args:
            readings: One flat, raw observation, or a row for each copy of an environment.
            resets: Whether an episode begins with each observation.
            pixels: The bytes of any images.
        """

    def took(self, scores: np.ndarray) -> None:
        """Note the step's action: the outputs, with their noise and their mask."""


# (the policy, how many copies it acts for or None for a single observation) → its actor
MakeActor = Callable[[Policy, int | None], Actor]


def actor_maker(config: Config) -> MakeActor:
    """Return `fastest_actor`, or `plain_actor` if `ppo.fused` and `fast_paths` are both off."""
    uses_kernel = config.ppo.fused or config.population.fast_paths
    return fastest_actor if uses_kernel else plain_actor


def fastest_actor(policy: Policy, copies: int | None = None) -> Actor:
    """Return the kernel's actor for a perceptron, JAX's for another built-in, or the plain one."""
    architecture = policy.network.architecture
    if isinstance(architecture, Perceptron):
        return KernelActor(policy, copies)
    if isinstance(architecture, BuiltIn):
        from fedrac.rollouts.jax_actor import JaxActor

        return JaxActor(policy, copies)
    return PlainActor(policy)


def plain_actor(policy: Policy, copies: int | None = None) -> Actor:
    return PlainActor(policy)


class KernelActor:
    """An Actor for a perceptron, compiled for this CPU. It agrees with the plain one to rounding.

    For one step at a time, NumPy's calls cost more than their arithmetic.
    """

    state = None

    def __init__(self, policy: Policy, copies: int | None = None) -> None:
        centred, self._run, outputs = actor_kernel(policy, np.inf, copies or 1)
        self._mean = policy.normalise.mean
        self._centred = centred if copies else centred[0]
        self._outputs = outputs if copies else outputs[0]

    def step(self, readings: np.ndarray, resets: Any, pixels: Any = None) -> np.ndarray:
        np.subtract(readings, self._mean, self._centred)
        self._run()
        return self._outputs

    def took(self, scores: np.ndarray) -> None:
        """Do nothing, as a perceptron remembers nothing."""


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

    activation = built_in_of(policy.network, "The kernel").activation
    normalise = policy.normalise
    limits = normalise(-sight), normalise(sight)
    return kernel.actor(policy.layers, activation, copies, normalise.scale, *limits)
