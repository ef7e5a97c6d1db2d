"""A round: the same for every backend, strategy, order, learner and environment."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from fedrac.config import Config
from fedrac.core.errors import RunFailed
from fedrac.federation.messages import Backend, Failure, Report
from fedrac.federation.server import diagnostics
from fedrac.federation.server.dispatch import Dispatcher
from fedrac.federation.server.modes import Exchange, mode_of
from fedrac.federation.server.oddities import Inspector
from fedrac.federation.server.records import Record, round_record
from fedrac.federation.server.screening import DIVERGED
from fedrac.federation.server.selection import blank_history, extended
from fedrac.federation.server.transitions import Round, plan_to_act, quorum, stages
from fedrac.federation.server.user_strategy import load_strategy, overrides
from fedrac.federation.state import State
from fedrac.population.params import Params
from fedrac.rollouts.steps import LEGAL_ACTIONS


class Coordinator:
    def __init__(self, config: Config, clients: Sequence[Params], backend: Backend) -> None:
        self.config, self.clients, self.mode = config, clients, mode_of(config)
        self.strategy = load_strategy(config)
        self.send = Dispatcher(config, clients, backend)
        self._inspector = Inspector(self.send)
        selects = overrides(config, "select_participants")
        self._keeps_history = selects or config.federation.selection != "uniform"

    def run_round(self, before: State) -> tuple[State, Record]:
        """The coordinator's half of Algorithm 1: the state after one more round, and its metrics.

        The clients' half is `federation.client.update.local_update`.
        """
        this_round, exchanges = Round(self.config, self.strategy, before), []
        clients = this_round.select(before)
        needed = quorum(self.config, len(clients))
        state = self.mode.prepared(self.send, before, clients)
        for stage in stages(self.config):
            tasks = this_round.plan(state, clients, stage, needed)
            exchange = self.mode.exchange(partial(self._inspector.exchange, state), tasks)
            needed -= sum(failure.excused for failure in exchange.failures)
            _require_quorum(exchange, needed)
            state = self.mode.commit(this_round, state, exchange)
            clients = exchange.clients
            exchanges.append(exchange)
        state = self._end_round(state, exchanges)
        record = round_record(state, exchanges) | this_round.scope.logged_under("strategy")
        return state, record | self._diagnose(state, exchanges)

    def evaluate(
        self, state: State, clients: Sequence[int] | None = None
    ) -> tuple[list[Report], list[Failure]]:
        """Play the evaluation's episodes on `clients`, or on all."""
        return self.send(plan_to_act("evaluate", state, clients or range(len(self.clients))))

    def _end_round(self, state: State, exchanges: Sequence[Exchange]) -> State:
        """Count the round, and take in its KL, its moments and its metrics."""
        last = exchanges[-1]
        state = self.mode.paced(self.config, state, last.reports)
        if self._keeps_history:
            reports = [report for exchange in exchanges for report in exchange.samples]
            history = state.history or blank_history(len(state.betas))
            state = replace(state, history=extended(history, state.round + 1, reports))
        met_masks = any(LEGAL_ACTIONS in report.metrics for report in last.samples)
        return replace(
            self.mode.with_moments(self.config, state, last.samples),
            spaces=replace(state.spaces, masked=state.spaces.masked or met_masks),
            round=state.round + 1,
            env_steps=state.env_steps + sum(report.steps for report in last.samples),
        )

    def _diagnose(self, state: State, exchanges: Sequence[Exchange]) -> Record:
        if not (self.mode.federates and self.config.diagnostics.due(state.round)):
            return {}
        local = diagnostics.local_networks([r for each in exchanges for r in each.reports])
        sent = {task.client: task for task in exchanges[0].tasks}
        reports, _ = self.send(diagnostics.plan_diagnosis(sent, state, local))
        return diagnostics.diagnosis_record(sent, local, reports)


def _require_quorum(exchange: Exchange, needed: int) -> None:
    if len(exchange.clients) >= max(1, needed):
        return
    number = exchange.tasks[0].round
    for failure in exchange.failures:
        if failure.cause.startswith(DIVERGED):
            raise RunFailed(
                f"In round {number}, on client {failure.client}, {failure.cause}. "
                "The last good state is kept. Try a lower ppo.learning_rate."
            )
    causes = "; ".join(
        f"client {failure.client}, {failure.cause}" for failure in exchange.failures[:3]
    )
    raise RunFailed(
        f"Round {number} has {len(exchange.clients)} sound reports, and federation.quorum needs "
        f"{needed}. Left out: {causes}"
    )
