"""From a state to tasks, and from reports to the next state. All of it is pure."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedrac.config import PPO, Config
from fedrac.core.arrays import Arrays
from fedrac.core.errors import RunFailed
from fedrac.federation.messages import NETWORKS, Kind, Report, Task, with_local_settings
from fedrac.federation.scope import Scope
from fedrac.federation.server.aggregators import aggregator_of
from fedrac.federation.server.optimizers import optimizer_of
from fedrac.federation.server.selection import blank_history
from fedrac.federation.server.strategies import FedAvg, Update
from fedrac.federation.state import State
from fedrac.learners.models import model_for

KL_TOLERANCE = 1.5


class Stage(NamedTuple):
    """One of a round's exchanges, as planned."""

    networks: Sequence[str]  # those that the clients fit
    first: bool = True
    last: bool = True


def stages(config: Config) -> list[Stage]:
    if config.federation.order == "two-stage":
        return [Stage(["critic"], last=False), Stage(["actor"], first=False)]
    return [Stage(NETWORKS)]


def quorum(config: Config, clients: int) -> int:
    """How many of `clients` must report. The margin keeps 0.7 × 10 from rounding up to 8."""
    return max(1, math.ceil(config.federation.quorum * clients - 1e-9))


class Round:
    """The strategy's decisions in the round that follows `state`."""

    def __init__(self, config: Config, strategy: FedAvg, state: State) -> None:
        self.config, self._strategy = config, strategy
        layouts = model_for(config, state.spaces).layouts
        self.scope = Scope(config, state.round + 1, layouts, aggregator_of(config.federation))

    def select(self, state: State) -> list[int]:
        history = state.history or blank_history(len(state.betas))
        chosen = self._ask("clients").select_participants(history, _memories(state))
        return sorted(map(int, chosen))

    def plan(self, state: State, clients: Sequence[int], stage: Stage) -> list[Task]:
        """Ask each of `clients` to fit the stage's networks to its own steps."""
        return [self._task(state, client, stage) for client in clients]

    def commit(self, state: State, tasks: Sequence[Task], reports: Sequence[Report]) -> State:
        """Aggregate each network of the screened `reports`, which are sorted by client."""
        settings = {task.client: task.settings for task in tasks}
        metrics = {report.client: dict(report.metrics) for report in reports}
        for network in reports[0].weights:
            updates = [self._update(state, r, network, settings[r.client]) for r in reports]
            state = self._stepped(state, network, updates, metrics)
            state = self._with_personal_parts(state, network, updates)
        return state

    def _task(self, state: State, client: int, stage: Stage) -> Task:
        memory, starts, steering = _memories(state), {}, {}
        for network, weights in state.weights_of(client).items():
            strategy = self._ask("start", client=client, network=network)
            starts[network] = strategy.starting_weights(weights, client, memory[network])
        for network in stage.networks:
            strategy = self._ask("steer", client=client, network=network)
            steering[network] = strategy.steer(state.weights[network], client, memory[network])
        return Task(
            "train",
            self.scope.round,
            client,
            state.spaces,
            starts,
            state.statistics_of(client),
            steering,
            beta=float(state.betas[client]),
            pinned=self.config.population.keep_alive or not stage.first,
            last=stage.last,
            settings=dict(self._ask("settings", client=client).local_settings(client, memory)),
        )

    def _update(
        self, state: State, report: Report, network: str, settings: dict[str, float]
    ) -> Update:
        model = model_for(with_local_settings(self.config, settings), state.spaces)
        pace = model.steps_and_rate(network, report.round, report.steps)
        return Update(report.client, report.weights[network], report.steps, *pace)

    def _stepped(self, state: State, network: str, updates: list[Update], metrics: Any) -> State:
        old, strategy = (
            state.weights[network],
            self._ask("aggregate", network=network, metrics=metrics),
        )
        aggregate, memory = strategy.aggregate(old, updates, _memories(state)[network])
        aggregate = np.asarray(aggregate, np.float64)
        if aggregate.shape != old.shape or not np.isfinite(aggregate.astype(np.float32)).all():
            raise RunFailed(
                f"In round {self.scope.round}, the strategy gave a misshapen "
                f"or non-finite {network}."
            )
        optimizer = optimizer_of(self.config.federation)
        weights, moments = optimizer.step(old, aggregate, state.optimizer.get(network, {}))
        return replace(
            state,
            weights=state.weights | {network: weights.astype(np.float32)},
            memory=state.memory | {network: memory},
            optimizer=state.optimizer | {network: moments},
        )

    def _with_personal_parts(self, state: State, network: str, updates: list[Update]) -> State:
        mask = np.zeros(state.weights[network].size, bool)
        for name in self._ask("personal", network=network).personal_parts():
            mask[self.scope.layouts[network][name].span] = True
        if not (mask.any() or network in state.personal):
            return state
        own = state.own_weights
        own = own | {u.client: own.get(u.client, {}) | {network: u.weights} for u in updates}
        return replace(state, own_weights=own, personal=state.personal | {network: mask})

    def _ask(self, purpose: str, **about: Any) -> FedAvg:
        self._strategy.scope = replace(self.scope, purpose=purpose, **about)
        return self._strategy


def _memories(state: State) -> dict[str, Arrays]:
    return {network: state.memory.get(network, {}) for network in NETWORKS}


def plan_to_act(kind: Kind, state: State, clients: Sequence[int]) -> list[Task]:
    """Tasks that run the policy and learn nothing, and so need no critic."""
    actors = ({"actor": state.weights_of(client)["actor"]} for client in clients)
    return [
        Task(kind, state.round, client, state.spaces, actor, state.statistics_of(client))
        for client, actor in zip(clients, actors, strict=True)
    ]


def adapted_beta(ppo: PPO, beta: float, kl: float) -> float:
    if kl > ppo.kl_target * KL_TOLERANCE:
        beta *= 2
    elif kl < ppo.kl_target / KL_TOLERANCE:
        beta /= 2
    return min(max(beta, ppo.min_beta), ppo.max_beta)
