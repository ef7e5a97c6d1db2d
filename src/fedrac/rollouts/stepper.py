"""The policy's forward pass for one observation at a time, as few NumPy calls as it can be.

At this size a call costs more than its arithmetic. So each layer's bias rides in its matrix, on
an input that is always 1, and every result goes into an array made beforehand.
"""

from collections.abc import Callable

import numpy as np

from fedrac.models.policy import Policy


def stepper(
    policy: Policy, sight: np.ndarray | float = np.inf
) -> Callable[[np.ndarray], np.ndarray]:
    """`policy.network(policy.normalise(observation.clip(-sight, sight)))`, to rounding."""
    mean, scale, _ = policy.normalise
    floor, ceiling = policy.normalise(-sight), policy.normalise(sight)
    matrices = [np.column_stack(layer) for layer in policy.layers]
    inputs = [np.ones(matrix.shape[1], np.float32) for matrix in matrices]
    hidden = [
        (matrix.dot, before, after[:-1], np.zeros_like(after[:-1]))
        for matrix, before, after in zip(matrices, inputs, inputs[1:], strict=False)
    ]
    first, last, output = inputs[0][:-1], inputs[-1], matrices[-1].dot
    subtract, divide, maximum, minimum = np.subtract, np.divide, np.maximum, np.minimum
    activations: dict[str, Callable[..., np.ndarray]] = {"relu": maximum, "tanh": _tanh}
    activate = activations[policy.network.activation]

    def outputs(observation: np.ndarray) -> np.ndarray:
        divide(subtract(observation, mean, first), scale, first)
        minimum(maximum(first, floor, out=first), ceiling, out=first)
        for times, before, after, zeros in hidden:
            activate(times(before, after), zeros, out=after)
        return output(last)

    return outputs


def _tanh(units: np.ndarray, _zeros: np.ndarray, out: np.ndarray) -> np.ndarray:
    return np.tanh(units, out)
