"""What a learner offers: a Model on NumPy for everyone, and a LocalUpdate on JAX for clients."""

from typing import NamedTuple, Protocol

import numpy as np

from fedrac.core.arrays import Arrays
from fedrac.models.networks import Network, Part

Fit = tuple[np.ndarray, dict[str, float]]  # a network's new weights, and metrics


class Steering(NamedTuple):
    """How a client bends its gradient steps on one network.

    Args:
        proximal: μ. μ · (local − received) joins the gradient.
        correction: A vector that joins each step's direction, after clipping and Adam's scaling.
    """

    proximal: float | None = None
    correction: np.ndarray | None = None


class Turn(NamedTuple):
    """One of the `total` exchanges among which a fit's minibatches are shared."""

    number: int = 0  # from 0
    total: int = 1
    advantage_scale: float | None = None  # the fleet's, if it has one yet

    @property
    def last(self) -> bool:
        return self.number == self.total - 1

    def share_of(self, steps: int) -> slice:
        return slice(steps * self.number // self.total, steps * (self.number + 1) // self.total)


class Model(Protocol):
    """An actor and a critic, each a flat vector. They share no weights."""

    sizes: dict[str, int]
    layouts: dict[str, dict[str, Part]]
    hidden_units: int  # in both together
    normalises: bool  # whether they see standardised observations

    def initial(self, rng: np.random.Generator) -> Arrays: ...

    def acting_network(self, actor: np.ndarray, rounds_done: int) -> Network: ...

    def values(
        self, critic: np.ndarray, observations: np.ndarray, actions: np.ndarray
    ) -> np.ndarray: ...

    def steps_and_rate(self, network: str, round_number: int, samples: int) -> tuple[int, float]:
        """How many gradient steps a client takes, and at what rate."""


class LocalUpdate(Protocol):
    """Made from a model, the weights that collected, a scaled rollout, the round's number, and
    each network's generator. A fit takes one turn's steps from `start`, and its metrics may wait
    for the last turn."""

    received: Arrays

    def fit_critic(self, start: np.ndarray, steering: Steering, turn: Turn) -> Fit: ...

    def fit_actor(
        self, start: np.ndarray, critic: np.ndarray, beta: float, steering: Steering, turn: Turn
    ) -> Fit:
        """Improve the actor on the advantages that `critic` gives."""
