"""The policy's forward pass for one step at a time, where a call costs more than its arithmetic."""

from collections.abc import Callable

import numpy as np

from fedrac.models import kernel
from fedrac.models.policy import Policy


def stepper(
    policy: Policy, sight: np.ndarray | float = np.inf, copies: int | None = None
) -> Callable[[np.ndarray], np.ndarray]:
    """`policy.network(policy.normalise(observation.clip(-sight, sight)))`, to rounding.

    With `copies`, it takes and gives a row for each. The next call overwrites what it gives.
    """
    (mean, scale, _), network, subtract = policy.normalise, policy.network, np.subtract
    limits = policy.normalise(-sight), policy.normalise(sight)
    centred, run, results = kernel.actor(
        network.layers, network.activation, copies or 1, scale, *limits
    )
    if not copies:
        centred, results = centred[0], results[0]

    def outputs(observation: np.ndarray) -> np.ndarray:
        subtract(observation, mean, centred)
        run()
        return results

    return outputs
