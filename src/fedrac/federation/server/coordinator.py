"""A round: the same for every backend, strategy, order, learner and environment."""

from collections.abc import Sequence
from functools import partial

from fedrac.config import Config
from fedrac.core.errors import RunFailed
from fedrac.federation.messages import Backend, Failure, Report
from fedrac.federation.server import diagnostics
from fedrac.federation.server.dispatch import Dispatcher
from fedrac.federation.server.modes import Exchange, mode_of
from fedrac.federation.server.records import Record, round_record
from fedrac.federation.server.screening import DIVERGED
from fedrac.federation.server.transitions import (
    commit,
    end_round,
    participants,
    plan,
    plan_to_act,
    quorum,
    stages,
)
from fedrac.federation.server.user_strategy import load_strategy
from fedrac.federation.state import State
from fedrac.population.params import Params


class Coordinator:
    def __init__(self, config: Config, clients: Sequence[Params], backend: Backend) -> None:
        self.config, self.clients, self.mode = config, clients, mode_of(config)
        self.strategy = load_strategy(config)
        self.send = Dispatcher(config, clients, backend)

    def run_round(self, before: State) -> tuple[State, Record]:
        """The coordinator's half of Algorithm 1: the state after one more round, and its metrics.

        The clients' half is `federation.client.update.local_update`.
        """
        config, strategy, state, exchanges = self.config, self.strategy, before, []
        clients = participants(config, state)
        needed = quorum(config, len(clients))
        for stage in stages(config):
            exchange = self.mode.exchange(self.send, plan(config, strategy, state, clients, stage))
            _require_quorum(exchange, needed)
            state = self.mode.commit(partial(commit, config, strategy), state, exchange.reports)
            clients = exchange.clients
            exchanges.append(exchange)
        state = end_round(config, self.mode, state, exchange.reports)
        return state, round_record(state, exchanges) | self._diagnose(before, state, exchanges)

    def evaluate(
        self, state: State, clients: Sequence[int] | None = None
    ) -> tuple[list[Report], list[Failure]]:
        """Play the evaluation's episodes on `clients`, or on all."""
        return self.send(plan_to_act("evaluate", state, clients or range(len(self.clients))))

    def _diagnose(self, before: State, after: State, exchanges: Sequence[Exchange]) -> Record:
        if not (self.mode.federates and self.config.diagnostics.due(after.round)):
            return {}
        local = diagnostics.local_networks([r for each in exchanges for r in each.reports])
        reports, _ = self.send(diagnostics.plan_diagnosis(before, after, local))
        return diagnostics.diagnosis_record(before, local, reports)


def _require_quorum(exchange: Exchange, needed: int) -> None:
    if len(exchange.clients) >= needed:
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
