"""FedAvg, FedProx and SCAFFOLD. A strategy sees one network at a time, as a flat vector."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.learners.protocol import Steering


class Update(NamedTuple):
    client: int
    weights: np.ndarray
    steps: int  # environment steps
    gradient_steps: int
    rate: float  # this network's learning rate in this round


class FedAvg:
    """Subclass this for a strategy of your own.

    Keep lasting state in `memory`, never on `self`: it starts empty, each network has its own,
    and the checkpoint stores it.
    """

    def __init__(self, config: Config) -> None:
        self.config = config

    def steer(self, weights: np.ndarray, client: int, memory: Arrays) -> Steering:
        """How `client` should bend its steps from the global `weights`."""
        return Steering()

    def aggregate(
        self, weights: np.ndarray, updates: Sequence[Update], memory: Arrays
    ) -> tuple[np.ndarray, Arrays]:
        """The new global weights and the new memory. `updates` are sorted by client."""
        total = sum(update.steps * update.weights.astype(np.float64) for update in updates)
        return np.asarray(total) / sum(update.steps for update in updates), memory


class FedProx(FedAvg):
    def steer(self, weights: np.ndarray, client: int, memory: Arrays) -> Steering:
        return Steering(proximal=self.config.federation.mu or None)


class Scaffold(FedAvg):
    """The memory holds c, and cᵢ under each client's number once it has taken part."""

    def steer(self, weights: np.ndarray, client: int, memory: Arrays) -> Steering:
        zeros = np.zeros_like(weights)
        return Steering(correction=memory.get("c", zeros) - memory.get(str(client), zeros))

    def aggregate(
        self, weights: np.ndarray, updates: Sequence[Update], memory: Arrays
    ) -> tuple[np.ndarray, Arrays]:
        control = memory.get("c", np.zeros_like(weights)).astype(np.float64)
        changes = {
            str(u.client): (weights - u.weights.astype(np.float64)) / (u.gradient_steps * u.rate)
            - control
            for u in updates
            if u.rate > 0
        }
        fresh = {client: memory.get(client, 0) + change for client, change in changes.items()}
        fresh["c"] = control + sum(changes.values()) / (self.config.population.clients or 1)
        memory = memory | {name: array.astype(np.float32) for name, array in fresh.items()}
        return super().aggregate(weights, updates, memory)


BUILT_IN = {"fedavg": FedAvg, "fedprox": FedProx, "scaffold": Scaffold}
