"""The linear recurrence behind discounted returns, advantages and correlated noise."""

import numpy as np


def accumulate(inputs: np.ndarray, carry: np.ndarray | float) -> np.ndarray:
    """Return y, where y[0] = inputs[0] and y[t] = inputs[t] + carry[t] · y[t − 1].

    Each pass doubles the span that y[t] covers, so a rollout takes 11 passes, not 2,048 steps.
    """
    total = np.array(inputs, np.float64)
    carry = np.full(total.shape, carry, np.float64)
    span = 1
    while span < len(total):
        total[span:] += carry[span:] * total[:-span]
        carry[span:] = carry[span:] * carry[:-span]
        span *= 2
    return total
