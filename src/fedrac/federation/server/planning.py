"""Plan a round: its exchanges, and the task that each client gets in each."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.copying import changed
from fedrac.federation.server.strategies import FedAvg
from fedrac.federation.state import State
from fedrac.federation.tasks import Train, networks_due
from fedrac.learners.protocol import Exchange, Learner, Steering


class RoundPlan:
    """Gathers what the strategy and the learner have to tell the clients in one round.

    Args:
        config: The run's settings.
        learner: The round's.
        ask: Returns the strategy, with its scope set for one call.
        state: As the round begins.

    Attributes:
        exchanges: As `exchanges_of` gives them.
        private_parts: The names of the parts that are never uploaded, for each network with any.
    """

    def __init__(
        self, config: Config, learner: Learner, ask: Callable[..., FedAvg], state: State
    ) -> None:
        self._config = config
        self._learner = learner
        self._ask = ask
        self._averaged_once = learner.averaged_once(state.learner_memory)
        self._first_tasks: dict[int, Train] = {}  # of the networks that are being fitted
        self.exchanges = exchanges_of(config, learner, self._averaged_once)
        self.private_parts = {
            network: names
            for network in learner.layouts
            if (names := list(ask("private", network=network).private_parts()))
        }

    def task_for(
        self, state: State, client: int, networks: Sequence[str], exchange: Exchange, quorum: int
    ) -> Train:
        """Return the task that asks `client` to fit `networks` to its own steps."""
        if exchange.number:
            return self._later_task(state, client, networks, exchange, quorum)
        weights = self._starting_weights(state, client, list(self._learner.layouts))
        steering = self._steering(state, client, networks)
        settings = self._ask("settings", client=client).local_settings(client, state.memories)
        values = self._ask("values", client=client).loss_values(client, state.memories)
        is_second_stage = client in self._first_tasks
        self._first_tasks[client] = Train(
            state.round + 1,
            client,
            state.spaces,
            weights,
            state.statistics_of(client),
            steering=steering,
            hyperparameters=self._learner.hyperparameters(state.learner_memory, client),
            settings=self._learner.local_settings(state.learner_memory, settings),
            exchange=exchange,
            averaged_once=self._averaged_once,
            ends_round=exchange.last and "actor" in networks,
            quorum=quorum,
            pinned=self._config.population.keep_alive or is_second_stage,
            keep_alive=state.keep_alive,
            from_strategy={name: np.asarray(x, np.float32) for name, x in values.items()},
            private_parts=self.private_parts,
            state_version=state.state_versions.get(client, 0),
        )
        return self._first_tasks[client]

    def _later_task(
        self, state: State, client: int, networks: Sequence[str], exchange: Exchange, quorum: int
    ) -> Train:
        """Return the client's first task again, with the weights of only those that are due."""
        first = self._first_tasks[client]
        due = networks_due(networks, self._averaged_once, exchange)
        unmoved = {name: first.weights[name] for name in due if name in self._averaged_once}
        return changed(
            first,
            weights=self._starting_weights(state, client, due) | unmoved,
            round_start_weights=first.weights,
            steering=self._steering(state, client, networks),
            exchange=exchange,
            ends_round=exchange.last and "actor" in networks,
            quorum=quorum,
            pinned=True,  # to the worker that holds its rollout
        )

    def _starting_weights(self, state: State, client: int, networks: Sequence[str]) -> Arrays:
        """Return what `client` starts from. Under FedAvg, that is the global networks."""
        present = state.weights_of(client)
        memory = state.memories
        weights = {}
        for network in networks:
            strategy = self._ask("start", client=client, network=network)
            weights[network] = strategy.starting_weights(present[network], client, memory[network])
        return weights

    def _steering(self, state: State, client: int, networks: Sequence[str]) -> dict[str, Steering]:
        """Return how `client` is to bend its steps on each network. Under FedAvg, not at all."""
        memory = state.memories
        steering = {}
        for network in networks:
            strategy = self._ask("steer", client=client, network=network)
            steering[network] = strategy.steer(state.weights[network], client, memory[network])
        return steering


def exchanges_of(
    config: Config, learner: Learner, averaged_once: Collection[str] = ()
) -> list[tuple[list[str], Exchange]]:
    """Return a round's exchanges in order, each with the networks that it fits.

    `federation.exchanges` shares each fit among so many. Under "two-stage", the actor's come after
    those of the other networks, so that it learns from their aggregate.
    """
    stages = [list(learner.layouts)]
    if config.federation.order == "two-stage":
        stages = [[name for name in learner.layouts if name != "actor"], ["actor"]]
    exchanges = []
    for networks in stages:
        total = 1 if set(networks) <= set(averaged_once) else config.exchanges
        exchanges += [(networks, Exchange(number, total)) for number in range(total)]
    return exchanges
