"""Combine the clients' vectors into one, and move the global network towards it.

Adam and Yogi are those of Reddi et al., Adaptive Federated Optimization, with Adam's correction
for starting from zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from fedrac.config.federation import Federation
from fedrac.core.arrays import Arrays
from fedrac.federation.scope import weighted_mean
from fedrac.learners.protocol import Combine

SQUARES_DECAY = 0.99  # β₂
EPSILON = 1e-4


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


class ServerOptimizer(Protocol):
    """Moves a global network towards the aggregate of the clients' networks."""

    def step(
        self, weights: np.ndarray, aggregate: np.ndarray, memory: Arrays
    ) -> tuple[np.ndarray, Arrays]:
        """Return the next weights, and the next memory.

        Args:
            weights: The global network before the step.
            aggregate: The clients' combined network, in float64. The change is Δ = `aggregate` −
                `weights`.
            memory: What the previous step returned. It is empty at first.
        """


@dataclass(frozen=True)
class SGD:
    """Descent with momentum: v ← momentum · v + Δ, and the weights move by rate · v."""

    rate: float = 1.0
    momentum: float = 0.0

    def step(
        self, weights: np.ndarray, aggregate: np.ndarray, memory: Arrays
    ) -> tuple[np.ndarray, Arrays]:
        change = aggregate - weights
        velocity = self.momentum * memory.get("velocity", 0) + change
        overshoot = self.rate * velocity - change  # exactly 0 by default, which keeps FedAvg's bits
        return aggregate + overshoot, {"velocity": velocity} if self.momentum else {}


@dataclass(frozen=True)
class Adam:
    """Adam: the weights move by rate · m / (√v + ε), for running means m of Δ and v of Δ²."""

    rate: float = 0.01
    momentum: float = 0.9  # β₁

    def step(
        self, weights: np.ndarray, aggregate: np.ndarray, memory: Arrays
    ) -> tuple[np.ndarray, Arrays]:
        change = aggregate - weights
        count = memory.get("count", 0) + 1
        mean = self.momentum * memory.get("mean", 0) + (1 - self.momentum) * change
        squares = memory.get("squares", np.zeros_like(change))
        squares = squares + (1 - SQUARES_DECAY) * self.pull(squares, change**2)
        size = np.sqrt(squares / (1 - SQUARES_DECAY**count)) + EPSILON
        moved = weights + self.rate * mean / (1 - self.momentum**count) / size
        return moved, {"count": np.asarray(count), "mean": mean, "squares": squares}

    def pull(self, squares: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Return the direction in which the `new` Δ² moves v."""
        return new - squares


class Yogi(Adam):
    """Adam in which v moves by a share of Δ² itself, so small changes cannot shrink it fast."""

    def pull(self, squares: np.ndarray, new: np.ndarray) -> np.ndarray:
        return np.sign(new - squares) * new


OPTIMIZERS: dict[str, type[SGD | Adam]] = {"sgd": SGD, "adam": Adam, "yogi": Yogi}


def optimizer_of(federation: Federation, rate_share: float = 1.0) -> ServerOptimizer:
    """Return the server optimiser that the settings name, at `rate_share` of its rate."""
    given = {"rate": federation.server_learning_rate, "momentum": federation.server_momentum}
    kind = OPTIMIZERS[federation.server_optimizer]
    optimizer = kind(**{name: value for name, value in given.items() if value is not None})
    return replace(optimizer, rate=optimizer.rate * rate_share)
