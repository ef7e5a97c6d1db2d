"""The policy's forward pass for one step at a time, where a call costs more than its arithmetic."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fedrac.models import kernel
from fedrac.models.policy import Policy


def stepper(
    policy: Policy, sight: np.ndarray | float = np.inf, copies: int | None = None
) -> Callable[[np.ndarray], np.ndarray]:
    """`policy.network(policy.normalise(observation.clip(-sight, sight)))`, to rounding.

    With `copies`, it takes and gives a row for each. The next call overwrites what it gives.
    """
    mean = policy.normalise.mean
    subtract = np.subtract
    centred, run, results = actor_kernel(policy, sight, copies or 1)
    if not copies:
        centred = centred[0]
        results = results[0]

    def outputs(observation: np.ndarray) -> np.ndarray:
        subtract(observation, mean, centred)
        run()
        return results

    return outputs


def actor_kernel(
    policy: Policy, sight: np.ndarray | float, copies: int
) -> tuple[np.ndarray, partial[None], np.ndarray]:
    """A place for observations less their mean, the call, and the place of its outputs."""
    network = policy.network
    normalise = policy.normalise
    limits = normalise(-sight), normalise(sight)
    return kernel.actor(network.layers, network.activation, copies, normalise.scale, *limits)
