"""FedAvg, FedProx and SCAFFOLD. A strategy sees one network at a time, as a flat vector."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.federation.scope import Scope
from fedrac.federation.server.selection import SELECTIONS
from fedrac.learners.protocol import Steering
from fedrac.population.clients import count_trained, trainable


class Update(NamedTuple):
    """What one client made of one network."""

    client: int
    weights: np.ndarray
    steps: int  # environment steps
    gradient_steps: int
    rate: float  # this network's learning rate in this round


class FedAvg:
    """Subclass this for a strategy of your own, and override any of its methods.

    A method that takes `weights` is called for the actor and for the critic, with that network as
    a flat float32 vector and that network's `memory`. The others get both memories, by name.

    Keep lasting state in `memory`, never on `self`: it starts empty, `aggregate` returns the next
    one, and the checkpoint stores it.

    Attributes:
        config: The run's settings.
        scope: The round, the network and its layout, the options, a generator, and `log`.
    """

    scope = Scope()

    def __init__(self, config: Config) -> None:
        self.config = config

    def select_participants(self, history: Arrays, memory: Mapping[str, Arrays]) -> Iterable[int]:
        """The numbers of this round's clients. One that is held out or away is replaced at random.

        Args:
            history: An array over all clients for "rounds", "last_round", "return" and each
                other metric. A metric is the client's latest, or NaN.
            memory: Each network's.
        """
        federation = self.scope.config.federation
        count = federation.clients_per_round or 1
        return SELECTIONS[federation.selection](history, count, self.scope.rng)

    def local_settings(self, client: int, memory: Mapping[str, Arrays]) -> Mapping[str, float]:
        """What `client` uses this round in place of the run's own, such as {"steps": 512}.

        The names are those under [ppo]: "steps", "epochs", "critic_epochs", "batch_size",
        "learning_rate", which here is the actor's alone, and "critic_learning_rate".
        """
        return {}

    def starting_weights(self, weights: np.ndarray, client: int, memory: Arrays) -> np.ndarray:
        """What `client` acts with and learns from. `weights` are global but for personal parts."""
        return weights

    def steer(self, weights: np.ndarray, client: int, memory: Arrays) -> Steering:
        """How `client` should bend its steps, given the global `weights`."""
        return Steering()

    def personal_parts(self) -> Iterable[str]:
        """The names, from `self.scope.layout`, of the parts that each client keeps as it left them.

        A client that has yet to take part starts from the global weights.
        """
        return ()

    def aggregate(
        self, weights: np.ndarray, updates: Sequence[Update], memory: Arrays
    ) -> tuple[np.ndarray, Arrays]:
        """The weights that the server optimiser moves towards, and the new memory.

        Args:
            weights: The global ones, before this round.
            updates: Sorted by client.
            memory: As the last round left it.
        """
        vectors = [u.weights for u in updates]
        sizes = [u.steps for u in updates]
        return self.scope.combine(vectors, sizes), memory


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
        fresh["c"] = control + sum(changes.values()) / (count_trained(self.config.population) or 1)
        memory = memory | {name: array.astype(np.float32) for name, array in fresh.items()}
        return super().aggregate(weights, updates, memory)


def with_members_control(config: Config, memory: Arrays) -> Arrays:
    """SCAFFOLD's memory after the fleet has changed: c is the mean cᵢ of those that train now."""
    if "c" not in memory:
        return memory
    members = trainable(config.population, range(config.population.clients or 0))
    own = [memory[str(c)].astype(np.float64) for c in members if str(c) in memory]
    control = sum(own, np.zeros(memory["c"].shape)) / max(1, len(members))
    rounding = 1e-3 * np.abs(control).max()
    if np.abs(control - memory["c"]).max() <= rounding:  # then no bit of it should change
        return memory
    return memory | {"c": control.astype(np.float32)}


BUILT_IN = {"fedavg": FedAvg, "fedprox": FedProx, "scaffold": Scaffold}
