"""The Actor protocol, and two ways to pass observations through a policy while collecting steps."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from fedrac.config import Config
from fedrac.models.perceptron import Perceptron, perceptron_in
from fedrac.models.policy import Policy


class Actor(Protocol):
    """How a simulator that steps in Python calls a policy. It holds the network's memory.

    The fast paths for JAX and the two robots compile the perceptron into their own loops instead.
    """

    def step(self, observations: np.ndarray, resets: bool | np.ndarray) -> np.ndarray:
        """Return the network's outputs, without noise. The next call may overwrite them.

        Args:
            observations: One flat, raw observation, or a row for each copy of an environment.
            resets: Whether an episode begins with each observation. It must at the first step.
        """


# (the policy, how many copies it acts for or None for a single observation) → its actor
MakeActor = Callable[[Policy, int | None], Actor]


def actor_maker(config: Config) -> MakeActor:
    """Return `fastest_actor`, or `PlainActor` if `ppo.fused` and `fast_paths` are both off."""
    uses_kernel = config.ppo.fused or config.population.fast_paths
    return fastest_actor if uses_kernel else PlainActor


def fastest_actor(policy: Policy, copies: int | None = None) -> Actor:
    """Return the kernel's actor for a perceptron, and the plain one for any other network."""
    if isinstance(policy.network.architecture, Perceptron):
        return KernelActor(policy, copies)
    return PlainActor(policy, copies)


class PlainActor:
    """An Actor that runs any network on NumPy."""

    def __init__(self, policy: Policy, copies: int | None = None) -> None:
        self._policy = policy
        self._state = policy.network.architecture.initial_state(copies or 1)

    def step(self, observations: np.ndarray, resets: bool | np.ndarray) -> np.ndarray:
        inputs = np.atleast_2d(self._policy.normalise(observations))
        outputs, self._state = self._policy.network.apply(
            self._state, inputs, np.atleast_1d(resets)
        )
        return np.asarray(outputs if observations.ndim == 2 else outputs[0], np.float32)


class KernelActor:
    """An Actor for a perceptron, compiled for this CPU. It agrees with the plain one to rounding.

    For one step at a time, NumPy's calls cost more than their arithmetic.
    """

    def __init__(self, policy: Policy, copies: int | None = None) -> None:
        centred, self._run, outputs = actor_kernel(policy, np.inf, copies or 1)
        self._mean = policy.normalise.mean
        self._centred = centred if copies else centred[0]
        self._outputs = outputs if copies else outputs[0]

    def step(self, observations: np.ndarray, resets: bool | np.ndarray) -> np.ndarray:
        np.subtract(observations, self._mean, self._centred)
        self._run()
        return self._outputs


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

    activation = perceptron_in(policy.network, "The kernel").activation
    normalise = policy.normalise
    limits = normalise(-sight), normalise(sight)
    return kernel.actor(policy.layers, activation, copies, normalise.scale, *limits)
