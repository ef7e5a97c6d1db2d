"""The coordinator's half of Algorithm 1, for every backend, strategy, order and learner."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from fedrac.config import Config
from fedrac.federation.outcomes import Failure, Report
from fedrac.federation.server import diagnostics
from fedrac.federation.server.anomalies import AnomalyFilter
from fedrac.federation.server.availability import availability_of
from fedrac.federation.server.dispatch import Dispatcher
from fedrac.federation.server.modes import Exchange, Mode
from fedrac.federation.server.pacing import with_imitations_scale
from fedrac.federation.server.quorum import Quorum
from fedrac.federation.server.records import Record, round_record
from fedrac.federation.server.selection import blank_history, extended
from fedrac.federation.server.transitions import Round, plan_to_act, stages
from fedrac.federation.server.user_strategy import load_strategy, overrides
from fedrac.federation.state import State
from fedrac.federation.tasks import Backend, Evaluate, Train
from fedrac.population.clients import Params


class Coordinator:
    """Runs rounds, from one state to the next.

    Args:
        config: The run's settings.
        clients: Each client's parameters.
        backend: Turns tasks into outcomes.
        mode: Says who learns, and how the clients' changes are combined and protected.
    """

    def __init__(
        self, config: Config, clients: Sequence[Params], backend: Backend, mode: Mode
    ) -> None:
        self.mode = mode
        self.availability = availability_of(backend)
        self.absent: frozenset[int] = frozenset()
        self.send = Dispatcher(config, clients, backend)
        self.regroup(config, clients)
        self._anomaly_filter = AnomalyFilter(self.send, self.mode.leaves_out_odd)
        self._has_own_starts = overrides(config, "starting_weights")
        selects = overrides(config, "select_participants")
        self._keeps_history = selects or config.federation.selection != "uniform"

    @property
    def members(self) -> list[int]:
        """Return the clients that have not been revoked."""
        return sorted(set(range(len(self.clients))).difference(self.config.population.revoked))

    def regroup(self, config: Config, clients: Sequence[Params]) -> None:
        """Go on with these settings and clients, after sites were invited or revoked."""
        self.config = self.send.config = config
        self.clients = self.send.clients = clients
        self.strategy = load_strategy(config)

    def run_round(self, before: State) -> tuple[State, Record]:
        """Run one round: select clients, send them the networks, and aggregate what they return.

        The clients' half is `federation.client.update.local_update`.

        Args:
            before: The state after the previous round.

        Returns:
            The state after this round, and the round's line of metrics.
        """
        this_round = Round(self.config, self.strategy, before)
        exchanges = []
        drawn = self.mode.select(this_round, before, self.absent)
        quorum = Quorum(self.config, len(drawn), self.mode.fewest)
        clients = quorum.worth_asking(drawn, self.absent)
        state = self.mode.prepare_clients(self.send, before, clients)
        for stage in stages(self.config):
            tasks = this_round.plan(state, clients, stage, quorum.needed)
            exchange = self.mode.exchange(partial(self._anomaly_filter.exchange, state), tasks)
            quorum.require(exchange)
            state = self.mode.commit(this_round, state, exchange)
            clients = exchange.clients
            exchanges.append(exchange)
        state = self._end_round(state, exchanges)
        if self._has_own_starts:
            next_round = Round(self.config, self.strategy, state)
            state = replace(state, acting=next_round.starting_actors(state))
        record = round_record(state, exchanges) | this_round.scope.logged_under("strategy")
        return state, record | self.mode.record(state) | self._diagnose(state, exchanges)

    def evaluate(
        self, state: State, clients: Sequence[int] | None = None
    ) -> tuple[list[Report], list[Failure]]:
        """Have `clients`, or all, play an evaluation. Return the reports and the failures."""
        return self.mode.play(self.send, plan_to_act(Evaluate, state, clients or self.members))

    def _end_round(self, state: State, exchanges: Sequence[Exchange]) -> State:
        """Count the round, and take in its KL, its moments and its metrics."""
        last = exchanges[-1]
        state = self.mode.adapt_pace(self.config, state, last.reports)
        if self._keeps_history:
            reports = [report for exchange in exchanges for report in exchange.samples]
            history = state.history or blank_history(len(state.betas))
            state = replace(state, history=extended(history, state.round + 1, reports))
        # An imitation's statistics stay, as its actions would shift by more than its noise.
        if not state.imitation:
            state = self.mode.with_moments(self.config, state, last.samples)
        elif last.reports and not self.config.privacy.epsilon:  # their KLs have no noise
            state = with_imitations_scale(self.config.ppo, state, last.reports)
        state = self._anomaly_filter.with_own_units(state)
        return replace(
            self.mode.with_action_masks(state, last.samples),
            round=state.round + 1,
            env_steps=state.env_steps + sum(report.steps for report in last.samples),
        )

    def _diagnose(self, state: State, exchanges: Sequence[Exchange]) -> Record:
        """Return the paper's measures of the round, if they are due."""
        if not (self.mode.federates and self.config.diagnostics.due(state.round)):
            return {}
        local = diagnostics.local_networks([r for each in exchanges for r in each.reports])
        sent = {task.client: task for task in exchanges[0].tasks if isinstance(task, Train)}
        reports, _ = self.send(diagnostics.plan_diagnosis(sent, state, local))
        return diagnostics.diagnosis_record(sent, local, reports)
