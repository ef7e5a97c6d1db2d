"""Combine the clients' vectors into one."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fedrac.config.federation import Federation
from fedrac.federation.scope import Combine, weighted_mean


def median(vectors: Sequence[np.ndarray], sizes: Sequence[float]) -> np.ndarray:
    """Return each coordinate's median. Sizes do not count, as a client may lie about its size."""
    return np.median(np.array(vectors, np.float64), axis=0)


def trimmed_mean(vectors: Sequence[np.ndarray], sizes: Sequence[float], trim: float) -> np.ndarray:
    """Return each coordinate's mean, without the share `trim` of the values at either end.

    That share is rounded down, and is at least one value.
    """
    count = len(vectors)
    dropped = min(max(1, int(trim * count + 1e-9)), (count - 1) // 2)
    return np.sort(np.array(vectors, np.float64), axis=0)[dropped : count - dropped].mean(0)


def aggregator_of(federation: Federation) -> Combine:
    """Return the function that `federation.aggregator` names."""
    aggregators: dict[str, Combine] = {
        "mean": weighted_mean,
        "median": median,
        "trimmed-mean": partial(trimmed_mean, trim=federation.trim),
    }
    return aggregators[federation.aggregator]
