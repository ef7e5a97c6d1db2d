"""FedAvg, which every strategy extends, and FedProx and SCAFFOLD.

A strategy sees one network at a time, as a flat vector.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.federation.scope import Scope
from fedrac.federation.server.participation import SELECTIONS
from fedrac.learners.protocol import Steering
from fedrac.population.clients import count_trained, trainable


class Update(NamedTuple):
    """What one client made of one network.

    Attributes:
        client: The client's number.
        weights: The fitted network, as a flat vector.
        steps: The environment steps that it learned from.
        gradient_steps: The gradient steps that it took in this exchange.
        rate: This network's learning rate in this round.
    """

    client: int
    weights: np.ndarray
    steps: int
    gradient_steps: int
    rate: float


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
        """Return this round's clients. One that is held out or away is replaced at random.

        Args:
            history: An array over all clients for "rounds", "last_round", "return" and each
                other metric. A metric is the client's latest, or NaN.
            memory: Each network's.
        """
        federation = self.scope.config.federation
        count = federation.clients_per_round or 1
        return SELECTIONS[self.config.selection](history, count, self.scope.rng)

    def local_settings(self, client: int, memory: Mapping[str, Arrays]) -> Mapping[str, float]:
        """Return what `client` uses this round in place of the run's own, such as {"steps": 512}.

        The names are those under [ppo]: "steps", "epochs", "critic_epochs", "batch_size",
        "learning_rate", which here is the actor's alone, and "critic_learning_rate".

        Args:
            client: The client's number.
            memory: Each network's memory, by the network's name.
        """
        return {}

    def starting_weights(self, weights: np.ndarray, client: int, memory: Arrays) -> np.ndarray:
        """Return the network that `client` acts with and learns from.

        Args:
            weights: The global network, with any parts that are this client's own.
            client: The client's number.
            memory: This network's memory.
        """
        return weights

    def deployed_weights(self, weights: np.ndarray, client: int, memory: Arrays) -> np.ndarray:
        """Return the actor that `client` is evaluated with and takes away.

        By default it is the one that the client would start its next round from.

        Args:
            weights: The global actor, with any parts that are this client's own.
            client: The client's number.
            memory: The actor's memory.
        """
        return self.starting_weights(weights, client, memory)

    def loss_values(self, client: int, memory: Mapping[str, Arrays]) -> Mapping[str, Any]:
        """Return numbers or arrays by name, which `client`'s loss finds in `batch.from_strategy`.

        Args:
            client: The client's number.
            memory: Each network's memory, by the network's name.
        """
        return {}

    def steer(self, weights: np.ndarray, client: int, memory: Arrays) -> Steering:
        """Return how `client` should bend its gradient steps.

        Args:
            weights: The global network.
            client: The client's number.
            memory: This network's memory.
        """
        return Steering()

    def personal_parts(self) -> Iterable[str]:
        """Return the names of the parts that each client keeps as it left them.

        The names are those of `self.scope.layout`. A client that has yet to take part starts from
        the global weights.
        """
        return ()

    def private_parts(self) -> Iterable[str]:
        """Return the names of the parts that each client keeps as it left them, and never uploads.

        A real site holds them in its folder. In `aggregate`, every update has them unchanged.
        """
        return ()

    def aggregate(
        self, weights: np.ndarray, updates: Sequence[Update], memory: Arrays
    ) -> tuple[np.ndarray, Arrays]:
        """Return the network that the server optimiser moves towards, and the new memory.

        Args:
            weights: The global network, before this exchange.
            updates: What each client made of it, sorted by client.
            memory: This network's memory, as the last exchange left it.
        """
        vectors = [u.weights for u in updates]
        sizes = [u.steps for u in updates]
        return self.scope.combine(vectors, sizes), memory


class FedProx(FedAvg):
    """FedAvg with a pull of strength `federation.mu` back towards the received weights."""

    def steer(self, weights: np.ndarray, client: int, memory: Arrays) -> Steering:
        return Steering(proximal=self.config.federation.mu or None)


class Scaffold(FedAvg):
    """SCAFFOLD. Its memory holds c, and cᵢ under each client's number once it has taken part."""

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
    """Return SCAFFOLD's memory for a changed fleet: c is the mean cᵢ of those that train now."""
    if "c" not in memory:
        return memory
    members = trainable(config.population, range(config.population.clients or 0))
    own = [memory[str(c)].astype(np.float64) for c in members if str(c) in memory]
    control = sum(own, np.zeros(memory["c"].shape)) / max(1, len(members))
    rounding = 1e-3 * np.abs(control).max()
    if np.abs(control - memory["c"]).max() <= rounding:  # then no bit of it should change
        return memory
    return memory | {"c": control.astype(np.float32)}
