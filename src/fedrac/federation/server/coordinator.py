"""The coordinator's half of Algorithm 1, for every backend, strategy, order and learner.

`Coordinator.run_round` is the algorithm, and its steps follow it in order. The clients' half is
`federation/client/update.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.config.local import with_local_settings
from fedrac.core.copying import changed
from fedrac.core.errors import RunFailed
from fedrac.core.seeds import generator
from fedrac.core.spaces import Spaces
from fedrac.federation.outcomes import Failure, Report
from fedrac.federation.scope import Scope
from fedrac.federation.server import diagnostics
from fedrac.federation.server.aggregation import Aggregation
from fedrac.federation.server.anomalies import AnomalyFilter
from fedrac.federation.server.availability import availability_of
from fedrac.federation.server.dispatch import Dispatcher, Results, plan_to_act
from fedrac.federation.server.modes import mode_of
from fedrac.federation.server.optimizers import aggregator_of, optimizer_of
from fedrac.federation.server.participation import Quorum, blank_history, extended
from fedrac.federation.server.planning import RoundPlan
from fedrac.federation.server.records import Record, round_record
from fedrac.federation.server.strategies import FedAvg, Update
from fedrac.federation.server.strategy_checks import load_strategy, overrides
from fedrac.federation.state import EVERY_CLIENT, State
from fedrac.federation.tasks import Evaluate, Task, Train
from fedrac.learners.protocol import Learner, Metrics, RoundMetrics
from fedrac.learners.registry import keeps_client_state, learner_for
from fedrac.models.networks import mask_of
from fedrac.population.clients import Params, with_substitutes


class Coordinator:
    """Runs rounds, from one state to the next.

    Args:
        config: The run's settings.
        send: Gets tasks to the clients, and screens what comes back.
        aggregation: Says what of the clients' work may reach the model.
        make_learner: Gives the learner for some settings and spaces.

    Attributes:
        absent: The sites that are known to be away. The run's loop keeps it up to date.
    """

    def __init__(
        self,
        config: Config,
        send: Dispatcher,
        aggregation: Aggregation,
        make_learner: Callable[[Config, Spaces], Learner] = learner_for,
    ) -> None:
        self.config = config
        self.send = send
        self.aggregation = aggregation
        self.availability = availability_of(send.backend)
        self.absent: frozenset[int] = frozenset()
        self._make_learner = make_learner
        self._scope = Scope()
        self._mode = mode_of(config)
        self._strategy = load_strategy(config)
        self._anomaly_filter = AnomalyFilter(send, aggregation.leaves_out_odd)
        deploying = "starting_weights", "deployed_weights"
        self._deploys = any(overrides(config, method) for method in deploying)
        # A real site may have a state through a transform of its own, unknown to the coordinator.
        self._counts_states = config.population.env is None or keeps_client_state(config)
        selects = overrides(config, "select_participants")
        self._keeps_history = selects or config.selection != "uniform"

    def run_round(self, state: State) -> tuple[State, Record]:
        """Run one round: select clients, send them the networks, and aggregate what they return.

        In the paper a round is one exchange. `planning.py` says when it has more.

        Args:
            state: The state after the previous round.

        Returns:
            The state after this round, and the round's line of metrics.
        """
        self._begin_round(state)
        away = self.absent.union(state.lateness.tasks)
        drawn = self.aggregation.select(self.config, state, self._select(state, away), away)
        quorum = Quorum(self.config, len(drawn), self.aggregation.fewest)
        clients = quorum.worth_asking(drawn, away, len(state.lateness.tasks))
        state = self._mode.prepare_clients(self.send, state, clients)

        all_results = []
        metrics: dict[int, Metrics] = {}
        for networks, exchange in self._plan.exchanges:
            self._scope = changed(self._scope, exchange=exchange.number)
            tasks = [
                self._plan.task_for(state, client, networks, exchange, quorum.needed)
                for client in clients
            ]
            results = self._train(state, tasks)
            quorum.require(results)
            reports = self.aggregation.release(state, results, networks, exchange)
            state = self._update_networks(state, tasks, reports)
            metrics = {r.client: metrics.get(r.client, {}) | r.metrics for r in reports}
            clients = results.clients  # one that fails is left out from there on
            all_results.append(results)

        state = self._adapt_learner(state, metrics, [report.steps for report in reports])
        state = self._end_round(state, all_results)
        return state, self._record(state, all_results)

    def _begin_round(self, state: State) -> None:
        self._learner = self._make_learner(self.config, state.spaces)
        self._scope = self._scope_after(state)
        self._plan = RoundPlan(self.config, self._learner, self._ask, state)
        self.aggregation.begin_round(state)

    def _select(self, state: State, away: frozenset[int]) -> list[int]:
        """Return the strategy's clients. Those `away` stay only where there are no others."""
        history = state.history or blank_history(state.clients)
        chosen = self._ask("clients").select_participants(history, state.memories)
        rng = generator(self.config.seed, "substitutes", state.round + 1)
        numbers = list(map(int, chosen))
        return sorted(with_substitutes(self.config.population, numbers, rng, away))

    def _train(self, state: State, tasks: Sequence[Task]) -> Results:
        """Send `tasks` to the clients, and return what comes of them.

        By default this comes to `self.send(tasks)`. Round that, from the inside out, are the filter
        for clients whose observations are in other units, any privacy, and the mode.
        """
        send = partial(self._anomaly_filter.send_and_filter, state)
        return self._mode.train(partial(self.aggregation.exchange, send), tasks)

    def _update_networks(
        self, state: State, tasks: Sequence[Train], reports: Sequence[Report]
    ) -> State:
        """Return `state` with each network that the `reports` bring aggregated, and stepped."""
        asked = {task.client: task for task in tasks}
        metrics = {report.client: dict(report.metrics) for report in reports}
        for network in reports[0].changes if reports else ():
            updates = [self._update_in(r, asked.get(r.client), state, network) for r in reports]
            if not self._mode.has_policy:
                state = _with_own_weights(state, network, updates)
                continue
            strategy = self._ask("aggregate", network=network, metrics=metrics)
            old = state.weights[network]
            uploaded = self._as_uploaded(network, old, updates)
            aggregate, memory = strategy.aggregate(old, uploaded, state.memories[network])
            state = changed(state, memory=state.memory | {network: memory})
            self._scope = changed(self._scope, memories=state.memories)
            state = self._step(state, network, np.asarray(aggregate, np.float64))
            state = self._keep_personal_parts(state, network, updates)
        return state

    def _update_in(self, report: Report, task: Train | None, state: State, network: str) -> Update:
        """Return what `report` made of one network. It has no `task` if it is late, or a sum."""
        learner = self._learner
        if task and task.settings:
            own_config = with_local_settings(self.config, task.settings)
            learner = self._make_learner(own_config, state.spaces)
        rollouts = self.config.federation.local_rollouts
        steps, rate = learner.steps_and_rate(network, state.round + 1, report.steps // rollouts)
        share = task.exchange_for(network).share_of(steps) if task else slice(0, steps)
        start = task.weights[network] if task else state.weights[network]
        weights = start + report.changes[network]
        gradient_steps = rollouts * (share.stop - share.start)
        return Update(report.client, weights, report.steps, gradient_steps, rate)

    def _step(self, state: State, network: str, aggregate: np.ndarray) -> State:
        """Return `state` after the server's optimiser has moved a network towards `aggregate`."""
        old = state.weights[network]
        number = state.round + 1
        if aggregate.shape != old.shape or not np.isfinite(aggregate.astype(np.float32)).all():
            raise RunFailed(
                f"In round {number}, the strategy gave a misshapen or non-finite {network}."
            )
        federation = self.config.federation
        share = federation.server_learning_rate_decay**state.round
        share *= self._learner.server_rate(state.learner_memory, network, number)
        optimizer = optimizer_of(federation, share)
        weights, moments = optimizer.step(old, aggregate, state.optimizer.get(network, {}))
        return changed(
            state,
            weights=state.weights | {network: weights.astype(np.float32)},
            optimizer=state.optimizer | {network: moments},
        )

    def _as_uploaded(self, network: str, old: np.ndarray, updates: list[Update]) -> list[Update]:
        """Return `updates` without their private parts, which no real site would have sent."""
        if network not in self._plan.private_parts:
            return updates
        private = mask_of(self._learner.layouts[network], self._plan.private_parts[network])
        return [each._replace(weights=np.where(private, old, each.weights)) for each in updates]

    def _keep_personal_parts(self, state: State, network: str, updates: list[Update]) -> State:
        """Return `state` with each client's own weights, if the strategy keeps any parts apart."""
        names = [*self._ask("personal", network=network).personal_parts()]
        names += self._plan.private_parts.get(network, ())
        if not (names or network in state.personal):
            return state
        state = _with_own_weights(state, network, updates)
        masks = state.personal | {network: mask_of(self._learner.layouts[network], names)}
        return replace(state, personal=masks, has_private_parts=bool(self._plan.private_parts))

    def _adapt_learner(self, state: State, metrics: dict[int, Metrics], steps: list[int]) -> State:
        """Return `state` with the learner's next memory, such as PPO's β."""
        if not metrics:
            return state
        measured = RoundMetrics(metrics, steps, self._scope.combine, state.round + 1)
        memory = self._learner.after_round(state.learner_memory, measured)
        return replace(state, learner_memory=memory)

    def _end_round(self, state: State, all_results: Sequence[Results]) -> State:
        """Count the round, and take in the moments from what came of its exchanges."""
        rollout_reports = all_results[-1].rollout_reports
        if self._counts_states:
            counted = {c: state.state_versions.get(c, 0) + 1 for c in all_results[-1].clients}
            state = replace(state, state_versions=state.state_versions | counted)
        if self._keeps_history:
            heard = [report for results in all_results for report in results.rollout_reports]
            history = state.history or blank_history(state.clients)
            state = replace(state, history=extended(history, state.round + 1, heard))
        # An imitation's statistics stay, as its actions would shift by more than its noise.
        if not state.imitation:
            state = self.aggregation.pool_moments(self.config, state, rollout_reports)
        state = self._anomaly_filter.with_own_units(state)
        state = self.aggregation.note_action_masks(state, rollout_reports)
        state = self.aggregation.end_round(state)
        new_steps = sum(report.steps for report in rollout_reports)
        state = replace(state, round=state.round + 1, env_steps=state.env_steps + new_steps)
        if self._deploys:
            state = replace(state, acting=self._deployed_actors(state))
        return state

    def _deployed_actors(self, state: State) -> dict[int, np.ndarray]:
        """Return the actors that the strategy has the clients keep, for `State.acting`."""
        scope = replace(self._scope_after(state), purpose="start", network="actor")
        memory = state.memories["actor"]
        actors = {}
        for client in range(state.clients):
            self._strategy.scope = replace(scope, client=client)
            present = state.weights_of(client)["actor"]
            actors[client] = self._strategy.deployed_weights(present, client, memory)
        if all(np.array_equal(actor, actors[0]) for actor in actors.values()):
            return {EVERY_CLIENT: actors[0]}
        return actors

    def _record(self, state: State, all_results: Sequence[Results]) -> Record:
        """Return the round's line of metrics, with the paper's diagnostics if they are due."""
        record = round_record(state, all_results) | self._scope.logged_under("strategy")
        record |= self.aggregation.record(state)
        if self._mode.federates and self.config.diagnostics.due(state.round):
            record |= diagnostics.diagnose_round(self.send, state, all_results)
        return record

    def _ask(self, purpose: str, **about: Any) -> FedAvg:
        """Return the strategy, with its `scope` set for one call."""
        self._strategy.scope = changed(self._scope, purpose=purpose, **about)
        return self._strategy

    def _scope_after(self, state: State) -> Scope:
        combine = aggregator_of(self.config.federation)
        return Scope(
            self.config, state.round + 1, self._learner.layouts, combine, memories=state.memories
        )

    @property
    def clients(self) -> Sequence[Params]:
        """Return each client's parameters."""
        return self.send.clients

    @property
    def members(self) -> list[int]:
        """Return the clients that have not been revoked."""
        return sorted(set(range(len(self.clients))).difference(self.config.population.revoked))

    def regroup(self, config: Config, clients: Sequence[Params]) -> None:
        """Go on with these settings and clients, after sites were invited or revoked."""
        self.config = config
        self.send.config = config
        self.send.clients = clients
        self._strategy = load_strategy(config)

    def evaluate(
        self, state: State, clients: Sequence[int] | None = None, interleaved: bool = False
    ) -> tuple[list[Report], list[Failure]]:
        """Have `clients`, or all, play an evaluation. Return the reports and the failures.

        If it is `interleaved`, a client's controller plays too, by turns with the policy.
        """
        tasks = plan_to_act(Evaluate, state, clients or self.members, interleaved=interleaved)
        return self.aggregation.evaluate(self.send, tasks)


def _with_own_weights(state: State, network: str, updates: Sequence[Update]) -> State:
    own = dict(state.own_weights)
    for update in updates:
        own[update.client] = own.get(update.client, {}) | {network: update.weights}
    return replace(state, own_weights=own)
