"""Several models, of which each client trains the one that suits it. After IFCA (Ghosh and others).

IFCA has a client try every model in every round, which costs nothing with a stored data set. Here
each try is a rollout. So a client spends every third of its turns on another model, and moves to
that one if it earns more there. The update from a try that fails is dropped.
"""

from collections.abc import Sequence

import numpy as np

from fedrac.core.arrays import Arrays
from fedrac.federation.server.strategies import FedAvg, Update

TURNS_FOR_A_TRY = 3
MOST_CLUSTERS = 100


class Clustered(FedAvg):
    """Keeps `clusters` models, a number in [federation.options] that is 3 by default.

    Each network's memory has its "models". The actor's also has an array over the clients for:

    - "chosen": the model that a client belongs to, and "earned", its latest return with that.
    - "played": the model of its latest turn, and "round", when that was.
    - "turns": how many it has had.
    """

    def starting_weights(self, weights: np.ndarray, client: int, memory: Arrays) -> np.ndarray:
        return self._models(weights, memory)[self._to_play(self._clients(), client)]

    def deployed_weights(self, weights: np.ndarray, client: int, memory: Arrays) -> np.ndarray:
        clients = self._clients()
        if not clients["turns"][client]:
            return weights
        return self._models(weights, memory)[clients["chosen"][client]]

    def aggregate(
        self, weights: np.ndarray, updates: Sequence[Update], memory: Arrays
    ) -> tuple[np.ndarray, Arrays]:
        """Average each model over its own clients. The most chosen stands as the global one."""
        clients = self._clients()
        for update in updates:
            self._note_turn(clients, update.client)
        counted = [u for u in updates if clients["played"][u.client] == clients["chosen"][u.client]]
        models = self._models(weights, memory).copy()
        for model in range(len(models)):
            if own := [u for u in counted if clients["chosen"][u.client] == model]:
                models[model], _ = super().aggregate(models[model], own, memory)
        sizes = np.bincount(clients["chosen"][clients["turns"] > 0])
        self.scope.log("largest_cluster", sizes.max() / sizes.sum())
        kept = clients if self.scope.network == "actor" else {}
        return models[sizes.argmax()] if counted else weights, kept | {"models": models}

    def _to_play(self, clients: Arrays, client: int) -> int:
        """Return the model that `client` plays in this round: its own, or the next one to try."""
        if clients["round"][client] == self.scope.round:
            return int(clients["played"][client])
        tries, turn = divmod(clients["turns"][client], TURNS_FOR_A_TRY)
        offset = 1 + tries % (self._count - 1) if turn == TURNS_FOR_A_TRY - 1 else 0
        return int((clients["chosen"][client] + offset) % self._count)

    def _note_turn(self, clients: Arrays, client: int) -> None:
        """Enter this round's turn in `clients`, unless an earlier exchange has."""
        if clients["round"][client] == self.scope.round:
            return
        model = self._to_play(clients, client)
        earned = self.scope.metrics[client].get("return", -np.inf)
        if model == clients["chosen"][client] or earned > clients["earned"][client]:
            clients["chosen"][client] = model
            clients["earned"][client] = earned
        clients["played"][client] = model
        clients["round"][client] = self.scope.round
        clients["turns"][client] += 1

    def _clients(self) -> Arrays:
        """Return a copy of the arrays over the clients, with room for any that have joined."""
        numbers = np.arange(self.config.population.clients or 0)
        clients = {name: np.zeros_like(numbers) for name in ("played", "round", "turns")}
        clients |= {"chosen": numbers % self._count, "earned": np.full(len(numbers), -np.inf)}
        for name, array in clients.items():
            known = self.scope.memories["actor"].get(name, ())
            array[: len(known)] = known
        return clients

    def _models(self, weights: np.ndarray, memory: Arrays) -> np.ndarray:
        return memory["models"] if memory else np.tile(weights, (self._count, 1))

    @property
    def _count(self) -> int:
        count = self.scope.options.get("clusters", 3)
        if type(count) is not int or not 2 <= count <= MOST_CLUSTERS:
            raise ValueError(f"federation.options.clusters should be from 2 to {MOST_CLUSTERS}.")
        return count
