"""What a learner offers: its networks on NumPy, for everyone, and its update, for clients."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from fedrac.core.arrays import Arrays
from fedrac.models.networks import BoundNetwork, Part
from fedrac.rollouts.trajectory import Rollout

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
        """Return this turn's share of `steps` gradient steps."""
        return slice(steps * self.number // self.total, steps * (self.number + 1) // self.total)


class Learner(Protocol):
    """A way of learning, and its networks. Each is a flat vector, and they share no weights.

    Attributes:
        sizes: Each network's number of weights, by its name.
        layouts: The named parts of each network.
        hidden_units: The number of hidden units in all of them, for a site's limit on memory.
        normalises: Whether they see standardised observations.
    """

    sizes: dict[str, int]
    layouts: dict[str, dict[str, Part]]
    hidden_units: int
    normalises: bool

    def initial(self, rng: np.random.Generator) -> Arrays:
        """Return each network's first weights, drawn from `rng`."""

    def acting_network(self, actor: np.ndarray, rounds_done: int) -> BoundNetwork:
        """Return the network that the flat `actor` acts with, after `rounds_done` rounds."""

    def values(
        self, critic: np.ndarray, observations: np.ndarray, actions: np.ndarray
    ) -> np.ndarray:
        """Return the flat `critic`'s values, with a row for each step.

        Args:
            critic: The critic's weights.
            observations: As the networks take them.
            actions: The actions at those steps, for a critic that judges them too.
        """

    def begin_update(
        self,
        received: Arrays,
        rollout: Rollout,
        round_number: int,
        generators: Mapping[str, np.random.Generator],
    ) -> "LocalUpdate":
        """Return one client's update for one round. Only this method may import JAX.

        Args:
            received: The networks that collected the rollout.
            rollout: The client's steps, as the networks see them.
            round_number: The round in progress, from 1.
            generators: Each network's source of random numbers.
        """

    def steps_and_rate(self, network: str, round_number: int, samples: int) -> tuple[int, float]:
        """Return how many gradient steps a client takes on `samples` steps, and at what rate."""


class LocalUpdate(Protocol):
    """One client's learning from one rollout, in one turn or in several.

    Attributes:
        received: The networks that collected the rollout.
    """

    received: Arrays

    def fit_critic(self, start: np.ndarray, steering: Steering, turn: Turn) -> Fit:
        """Take one turn's steps on the critic, and return its weights and any metrics.

        Args:
            start: The critic as this turn receives it.
            steering: How the strategy bends the steps.
            turn: Which share of the steps to take. The metrics may wait for the last turn.
        """

    def fit_actor(
        self, start: np.ndarray, critic: np.ndarray, beta: float, steering: Steering, turn: Turn
    ) -> Fit:
        """Take one turn's steps on the actor, and return its weights and any metrics.

        Args:
            start: The actor as this turn receives it.
            critic: The critic that gives the advantages, which the update order chooses.
            beta: The KL penalty.
            steering: How the strategy bends the steps.
            turn: Which share of the steps to take. The metrics may wait for the last turn.
        """
