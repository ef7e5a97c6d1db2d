"""Turn a state into a round's tasks, and its reports into the next state, by the strategy."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.copying import changed
from fedrac.core.errors import RunFailed
from fedrac.core.seeds import generator
from fedrac.federation.outcomes import Report
from fedrac.federation.scope import Scope
from fedrac.federation.server.aggregation import aggregator_of, optimizer_of
from fedrac.federation.server.pacing import actor_share, local_beta, local_rate
from fedrac.federation.server.selection import blank_history
from fedrac.federation.server.strategies import FedAvg, Update
from fedrac.federation.state import EVERY_CLIENT, State
from fedrac.federation.tasks import NETWORKS, PolicyTask, Task, Train, with_local_settings
from fedrac.learners.protocol import Turn
from fedrac.learners.registry import learner_for
from fedrac.population.clients import with_substitutes

Acting = TypeVar("Acting", bound=PolicyTask)


class Stage(NamedTuple):
    """One of a round's exchanges, as planned."""

    networks: Sequence[str]  # those that the clients fit
    turn: Turn
    first: bool
    last: bool


def stages(config: Config) -> list[Stage]:
    """Return a round's exchanges: `federation.exchanges` for both networks, or for each in turn."""
    two = config.federation.order == "two-stage"
    turns = config.federation.exchanges
    plan = list(itertools.product([["critic"], ["actor"]] if two else [NETWORKS], range(turns)))
    return [
        Stage(networks, Turn(number, turns), index == 0, index == len(plan) - 1)
        for index, (networks, number) in enumerate(plan)
    ]


class Round:
    """The strategy's decisions in the round that follows `state`."""

    def __init__(self, config: Config, strategy: FedAvg, state: State) -> None:
        self.config = config
        self._strategy = strategy
        self._spaces = state.spaces
        self._learner = learner_for(config, state.spaces)
        layouts = self._learner.layouts
        self.scope = Scope(config, state.round + 1, layouts, aggregator_of(config.federation))
        self._first_tasks: dict[int, Train] = {}  # of the turns in progress
        self.stage = stages(config)[0]

    def select(self, state: State, absent: Collection[int] = ()) -> list[int]:
        """Return a full round of clients. It has `absent` ones only where too few are present."""
        history = state.history or blank_history(len(state.betas))
        chosen = self._ask("clients").select_participants(history, _memories(state))
        rng = generator(self.config.seed, "substitutes", self.scope.round)
        return sorted(with_substitutes(self.config.population, list(map(int, chosen)), rng, absent))

    def plan(self, state: State, clients: Sequence[int], stage: Stage, needed: int) -> list[Train]:
        """Return tasks that ask each of `clients` to fit the stage's networks to its own steps."""
        self.stage = stage
        self.scope = changed(self.scope, exchange=stage.turn.number)
        return [self._task(state, client, stage, needed) for client in clients]

    def commit(self, state: State, tasks: Sequence[Task], reports: Sequence[Report]) -> State:
        """Return `state` with each network of the screened `reports` aggregated."""
        asked = {task.client: task for task in tasks}
        metrics = {report.client: dict(report.metrics) for report in reports}
        for network in reports[0].weights:
            updates = [self._update(asked[r.client], r, network) for r in reports]
            state = self._stepped(state, network, updates, metrics)
            state = self._with_personal_parts(state, network, updates)
        return state

    def step(self, state: State, network: str, aggregate: np.ndarray) -> State:
        """Return `state` after the server's optimiser has moved a network towards `aggregate`."""
        federation = self.config.federation
        old = state.weights[network]
        share = federation.server_learning_rate_decay**state.round
        optimizer = optimizer_of(
            federation, share * (actor_share(federation, state) if network == "actor" else 1)
        )
        weights, moments = optimizer.step(old, aggregate, state.optimizer.get(network, {}))
        return changed(
            state,
            weights=state.weights | {network: weights.astype(np.float32)},
            optimizer=state.optimizer | {network: moments},
        )

    def starting_actors(self, state: State) -> dict[int, np.ndarray]:
        """Return the actors that the strategy would hand out now, as `State.acting` holds them."""
        memory = _memories(state)["actor"]
        actors = {}
        for client in range(len(state.betas)):
            strategy = self._ask("start", client=client, network="actor")
            actors[client] = strategy.starting_weights(
                state.weights_of(client)["actor"], client, memory
            )
        if all(np.array_equal(actor, actors[0]) for actor in actors.values()):
            return {EVERY_CLIENT: actors[0]}
        return actors

    def _task(self, state: State, client: int, stage: Stage, needed: int) -> Train:
        """Return one client's task. After the first turn it brings only what is to be fitted."""
        memory = _memories(state)
        present = state.weights_of(client)
        starts = {}
        steering = {}
        sent = stage.networks if stage.turn.number else NETWORKS
        for network in sent:
            strategy = self._ask("start", client=client, network=network)
            starts[network] = strategy.starting_weights(present[network], client, memory[network])
        for network in stage.networks:
            strategy = self._ask("steer", client=client, network=network)
            steering[network] = strategy.steer(state.weights[network], client, memory[network])
        turn = stage.turn._replace(advantage_scale=state.pace.advantage_scale)
        now: dict[str, Any] = {"weights": starts, "steering": steering, "turn": turn}
        now |= {"last": stage.last, "quorum": needed}
        if turn.number:
            first = self._first_tasks[client]
            return changed(first, round_start_weights=first.weights, pinned=True, **now)
        own = self._ask("settings", client=client).local_settings(client, memory)
        self._first_tasks[client] = Train(
            self.scope.round,
            client,
            state.spaces,
            statistics=state.statistics_of(client),
            beta=local_beta(state, client),
            pinned=self.config.population.keep_alive or not stage.first,
            keep_alive=state.keep_alive,
            settings=local_rate(self.config.ppo, state, own),
            **now,
        )
        return self._first_tasks[client]

    def _update(self, task: Task, report: Report, network: str) -> Update:
        learner = self._learner
        if task.settings:
            learner = learner_for(with_local_settings(self.config, task.settings), self._spaces)
        steps, rate = learner.steps_and_rate(network, report.round, report.steps)
        share = task.turn.share_of(steps)
        return Update(
            report.client, report.weights[network], report.steps, share.stop - share.start, rate
        )

    def _stepped(self, state: State, network: str, updates: list[Update], metrics: Any) -> State:
        old = state.weights[network]
        strategy = self._ask("aggregate", network=network, metrics=metrics)
        aggregate, memory = strategy.aggregate(old, updates, _memories(state)[network])
        aggregate = np.asarray(aggregate, np.float64)
        if aggregate.shape != old.shape or not np.isfinite(aggregate.astype(np.float32)).all():
            raise RunFailed(
                f"In round {self.scope.round}, the strategy gave a misshapen "
                f"or non-finite {network}."
            )
        state = changed(state, memory=state.memory | {network: memory})
        return self.step(state, network, aggregate)

    def _with_personal_parts(self, state: State, network: str, updates: list[Update]) -> State:
        mask = np.zeros(state.weights[network].size, bool)
        for name in self._ask("personal", network=network).personal_parts():
            mask[self.scope.layouts[network][name].span] = True
        if not (mask.any() or network in state.personal):
            return state
        own = state.own_weights
        own = own | {u.client: own.get(u.client, {}) | {network: u.weights} for u in updates}
        return changed(state, own_weights=own, personal=state.personal | {network: mask})

    def _ask(self, purpose: str, **about: Any) -> FedAvg:
        self._strategy.scope = changed(self.scope, purpose=purpose, **about)
        return self._strategy


def _memories(state: State) -> dict[str, Arrays]:
    return {network: state.memory.get(network, {}) for network in NETWORKS}


def plan_to_act(
    kind: type[Acting], state: State, clients: Sequence[int], **fields: Any
) -> list[Acting]:
    """Return tasks that run each client's policy and learn nothing, so they bring no critic.

    Args:
        kind: The class of the tasks.
        state: Holds the policies.
        clients: The clients to ask.
        fields: Any further fields of that kind of task.
    """
    tasks = []
    for client in clients:
        weights = {"actor": state.actor_of(client)}
        statistics = state.statistics_of(client)
        tasks.append(kind(state.round, client, state.spaces, weights, statistics, **fields))
    return tasks
