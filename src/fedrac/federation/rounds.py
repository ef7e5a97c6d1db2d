"""A round: the same for every backend, strategy, order, learner and environment."""

from collections.abc import Sequence

from fedrac.config import Config
from fedrac.envs.population import Params
from fedrac.errors import RunFailed
from fedrac.federation import diagnosis
from fedrac.federation.coordinator import commit, participants, plan, plan_to_act, quorum
from fedrac.federation.exchange import Exchange
from fedrac.federation.messages import NETWORKS, Backend, Failure, Report
from fedrac.federation.own_strategy import load_strategy
from fedrac.federation.records import Record, Stage, round_record
from fedrac.federation.screening import DIVERGED
from fedrac.federation.state import State

ONE_STAGE, TWO_STAGES = [NETWORKS], [("critic",), ("actor",)]


class Federation:
    def __init__(self, config: Config, clients: Sequence[Params], backend: Backend) -> None:
        self.config, self.clients = config, clients
        self.strategy = load_strategy(config)
        self.exchange = Exchange(config, clients, backend)

    def run_round(self, before: State) -> tuple[State, Record]:
        """The coordinator's loop body in Algorithm 1. The clients' is `client.learn`."""
        config, state, stages = self.config, before, []
        clients = participants(config, state)
        for networks in TWO_STAGES if config.federation.order == "two-stage" else ONE_STAGE:
            tasks = plan(config, self.strategy, state, clients, networks)
            stage = Stage(tasks, *self.exchange(tasks))
            clients = stage.clients
            _require_quorum(config, stage)
            state = commit(config, self.strategy, state, stage.reports)
            stages.append(stage)
        return state, round_record(config, state, stages) | self._diagnose(before, state, stages)

    def evaluate(
        self, state: State, clients: Sequence[int] | None = None
    ) -> tuple[list[Report], list[Failure]]:
        return self.exchange(plan_to_act("evaluate", state, clients or range(len(self.clients))))

    def _diagnose(self, before: State, after: State, stages: Sequence[Stage]) -> Record:
        if not diagnosis.is_due(self.config, after.round):
            return {}
        local = diagnosis.local_networks([report for stage in stages for report in stage.reports])
        reports, _ = self.exchange(diagnosis.plan_diagnosis(before, after, local))
        return diagnosis.diagnosis_record(before, local, reports)


def _require_quorum(config: Config, stage: Stage) -> None:
    needed, number = quorum(config, config.federation.clients_per_round or 0), stage.tasks[0].round
    if len(stage.clients) >= needed:
        return
    for failure in stage.failures:
        if failure.cause.startswith(DIVERGED):
            raise RunFailed(
                f"In round {number}, on client {failure.client}, {failure.cause}. "
                "The last good state is kept. Try a lower ppo.learning_rate."
            )
    causes = "; ".join(
        f"client {failure.client}, {failure.cause}" for failure in stage.failures[:3]
    )
    raise RunFailed(
        f"Round {number} has {len(stage.clients)} sound reports, and federation.quorum needs "
        f"{needed}. Left out: {causes}"
    )
