"""A run's own evaluations: score the policy beside its references, and keep the best one."""

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter

from fedrac.config import Config
from fedrac.federation.messages import Failure, Report
from fedrac.federation.server import records
from fedrac.federation.server.coordinator import Coordinator
from fedrac.federation.server.records import Record
from fedrac.federation.server.references import References, play_reference
from fedrac.federation.server.transitions import plan_to_act
from fedrac.federation.state import State
from fedrac.population.holdout import held_out
from fedrac.runs.summary import endings, summarise
from fedrac.store import best as bests
from fedrac.store.folder import RunFolder
from fedrac.store.references import read_references, write_references


class Scorer:
    """All that it knows is in the folder, so a resumed run chooses and stops as it would have."""

    def __init__(self, coordinator: Coordinator, folder: RunFolder) -> None:
        self.coordinator, self.folder = coordinator, folder
        self.references = References(coordinator.send, read_references(folder, self.config))
        self.latest, self.best = folder.read_evaluation(), bests.read_best_evaluation(folder)

    @property
    def config(self) -> Config:
        return self.coordinator.config  # which follows a fleet that changes

    def is_due(self, state: State) -> bool:
        every, total = self.config.evaluation.every, self.config.federation.rounds
        return bool(every) and (state.round % every == 0 or state.round == total)

    def evaluate(self, state: State) -> Record:
        """Write evaluation.json, and return the entries for the round's line of metrics."""
        started, config, clients = perf_counter(), self.config, self.coordinator.clients
        reports, failures = self.coordinator.evaluate(state)
        # A real site's episodes never repeat, and may drift.
        if replays := config.population.env is None and self._is_last(state, reports):
            self.references.forget()
        if self.references.complete(state, [report.client for report in reports]) or replays:
            write_references(self.folder, config, self.references.returns)
        summary = summarise(config, clients, reports, failures, self.references.returns)
        self.latest = summary | {"round": state.round}
        self.folder.write_evaluation(self.latest)
        trained = [r for r in reports if r.client not in held_out(config.population)]
        record: Record = {f"eval_{name}": mean for name, mean in endings(trained).items()}
        record |= records.evaluation_record(trained)
        if apart := summary.get("held_out"):
            record |= {"held_out_return": apart["mean_return"]}
            record |= {"held_out_worst": apart["worst_return"]}
        missed = {"eval_left_out": records.left_out(failures)} if failures else {}
        return record | missed | {"eval_seconds": perf_counter() - started}

    def _is_last(self, state: State, reports: list[Report]) -> bool:
        """Whether the run ends with the evaluation that brought `reports`."""
        if not self.stops_early(state):
            return state.round == self.config.federation.rounds
        return not self._improves(summarise(self.config, self.coordinator.clients, reports, [], {}))

    def _improves(self, evaluation: Record) -> bool:
        return bests.improves(evaluation, self.best, self.config.population.revoked)

    def has_new_best(self, state: State) -> bool:
        latest = self.latest or {}
        # An evaluation from before there was a best policy has no comparisons either.
        is_of_state = "comparisons" in latest and latest["round"] == state.round > 0
        return is_of_state and self._improves(latest)

    def keep_as_best(self, state: State) -> None:
        assert self.latest
        self.best = self.latest
        bests.write_best(self.folder, self.config, state, self.best)

    def stops_early(self, state: State) -> bool:
        return bests.stops_early(self.config, state.round, self.best)

    def confirm_best(self) -> None:
        """The best of many scores flatters its policy. Score it again on fresh episodes."""
        if not self.best or "confirmed" in self.best:
            return
        send, state = self.coordinator.send, bests.read_best_state(self.folder, self.config)
        tasks = plan_to_act("score", state, [client["id"] for client in self.best["clients"]])
        answers, failures = send([replace(task, fresh=True) for task in tasks])
        if not (reports := [report for report in answers if report.returns]):
            return  # a resumed run tries again
        controlled = self.references.returns.get("controller", {})
        clients = [report.client for report in reports if report.client in controlled]
        references = {"controller": play_reference(send, state, "controller", clients, fresh=True)}
        confirmed = summarise(self.config, self.coordinator.clients, reports, failures, references)
        self.best |= {"confirmed": confirmed}
        bests.write_best_evaluation(self.folder, self.best)


class _Private(Scorer):
    """Scores have no noise, so a policy that they chose would not be covered."""

    def has_new_best(self, state: State) -> bool:
        return False


class _Summed(Scorer):
    """It knows the sum of the clients' returns, and nothing of any one."""

    def evaluate(self, state: State) -> Record:
        started = perf_counter()
        reports, failures = self.coordinator.evaluate(state)
        self.latest = self._summary(reports, failures) | {"round": state.round}
        self.folder.write_evaluation(self.latest)
        record: Record = {f"eval_{name}": mean for name, mean in endings(reports).items()}
        record |= records.evaluation_record(reports) | {"eval_worst": None}
        missed = {"eval_left_out": records.left_out(failures)} if failures else {}
        return record | missed | {"eval_seconds": perf_counter() - started}

    def confirm_best(self) -> None:
        if self.best and "confirmed" not in self.best:
            state, coordinator = bests.read_best_state(self.folder, self.config), self.coordinator
            tasks = plan_to_act("score", state, self.best["summed"])
            played = coordinator.mode.play(
                coordinator.send, [replace(t, fresh=True) for t in tasks]
            )
            self.best |= {"confirmed": self._summary(*played, self.best["summed"])}
            bests.write_best_evaluation(self.folder, self.best)

    def _summary(
        self, reports: list[Report], failures: list[Failure], asked: Sequence[int] | None = None
    ) -> Record:
        absent = {failure.client for failure in failures}.union(self.config.population.revoked)
        counted = [c for c in asked or range(len(self.coordinator.clients)) if c not in absent]
        return summarise(self.config, [], [], failures, {}) | {
            **endings(reports),
            "mean_return": reports[0].metrics["return"] if reports else None,
            "summed": counted if reports else [],
        }


def scorer_for(coordinator: Coordinator, folder: RunFolder) -> Scorer:
    privacy = coordinator.config.privacy
    kind = _Private if privacy.epsilon else _Summed if privacy.secure_aggregation else Scorer
    return kind(coordinator, folder)
