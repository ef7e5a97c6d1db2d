"""From the clients' vectors and their sizes to one vector."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fedrac.config.federation import Federation
from fedrac.federation.scope import Combine, weighted_mean


def median(vectors: Sequence[np.ndarray], sizes: Sequence[float]) -> np.ndarray:
    """Of each coordinate. Sizes do not count, as a client that lies may lie about its size."""
    return np.median(np.array(vectors, np.float64), axis=0)


def trimmed_mean(vectors: Sequence[np.ndarray], sizes: Sequence[float], trim: float) -> np.ndarray:
    """Each coordinate's mean without the share `trim` at either end: rounded down, at least one."""
    count = len(vectors)
    dropped = min(max(1, int(trim * count + 1e-9)), (count - 1) // 2)
    return np.sort(np.array(vectors, np.float64), axis=0)[dropped : count - dropped].mean(0)


def aggregator_of(federation: Federation) -> Combine:
    aggregators: dict[str, Combine] = {
        "mean": weighted_mean,
        "median": median,
        "trimmed-mean": partial(trimmed_mean, trim=federation.trim),
    }
    return aggregators[federation.aggregator]
