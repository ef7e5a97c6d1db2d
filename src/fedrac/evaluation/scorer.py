"""A run's own evaluations: score the policy beside its references, and keep the best one."""

from dataclasses import replace
from functools import partial
from operator import attrgetter
from time import perf_counter

from fedrac.config import Config
from fedrac.evaluation.references import References, play_reference
from fedrac.evaluation.safety import with_final_decisions
from fedrac.evaluation.summary import endings, summarise, tried_clients
from fedrac.federation.outcomes import Failure, Report
from fedrac.federation.server import records
from fedrac.federation.server.coordinator import Coordinator
from fedrac.federation.server.dispatch import plan_to_act
from fedrac.federation.server.records import Record
from fedrac.federation.state import State
from fedrac.federation.tasks import Score
from fedrac.population.clients import held_out
from fedrac.store import best as bests
from fedrac.store.folder import RunFolder
from fedrac.store.references import read_references, write_references

TOO_SLOW = "it is slow, and this evaluation does not wait for it"


class Scorer:
    """Evaluates a run as it trains, and keeps its best policy.

    All that it knows is in the folder, so a resumed run chooses and stops as it would have.
    """

    confirms = True  # the verdict comes from the best policy's fresh episodes

    def __init__(self, coordinator: Coordinator, folder: RunFolder, repeats: bool | None) -> None:
        """Prepare to score. `repeats` is whether a seed brings an episode back, if known."""
        self.coordinator = coordinator
        self.folder = folder
        self.repeats = repeats
        self.references = References(coordinator.send, read_references(folder, self.config))
        self.latest = folder.read_evaluation()
        self.best = bests.read_best_evaluation(folder)

    @property
    def config(self) -> Config:
        return self.coordinator.config  # which follows a fleet that changes

    def is_due(self, state: State) -> bool:
        every = self.config.evaluation.every
        total = self.config.federation.rounds
        return bool(every and total) and (state.round % every == 0 or state.round == total)

    def score_start(self, state: State) -> None:
        """Evaluate networks that were trained or imitated before round 1: they may be the best."""
        is_trained = state.imitation or self.config.start_from
        if is_trained and not (state.round or self.best) and self.is_due(state):
            self.evaluate(state)

    def evaluate(self, state: State, is_stop: bool = False) -> Record:
        """Write evaluation.json, and return the entries for the round's line of metrics."""
        started = perf_counter()
        is_last = is_stop or state.round == self.config.federation.rounds
        reports, failures = self._play(state, is_last)
        self.latest = self._evaluation_of(state, reports, failures)
        self.folder.write_evaluation(self.latest)
        self._note_unanswered(self.latest, state.lateness.slow)
        record = self._record(reports, self.latest)
        if failures:
            record["eval_left_out"] = records.left_out(failures)
        return record | {"eval_seconds": perf_counter() - started}

    def score_stop(self, state: State) -> None:
        """Evaluate the policy at which a run is stopped, as its last round's would have been."""
        if self.config.evaluation.every and not self.is_due(state):
            self.evaluate(state, is_stop=True)

    def has_new_best(self, state: State) -> bool:
        latest = self.latest or {}
        # An evaluation from before there was a best policy has no comparisons either.
        is_of_state = "comparisons" in latest and latest["round"] == state.round
        return is_of_state and self._improves(latest)

    def keep_as_best(self, state: State) -> None:
        assert self.latest
        self.best = self.latest
        bests.write_best(self.folder, self.config, state, self.best)

    def stops_early(self, state: State) -> bool:
        is_there = bests.reaches_target(self.config, self.latest)
        return is_there or bests.stops_early(self.config, state.round, self.best)

    def confirm_best(self) -> None:
        """Score the best policy again on fresh episodes, as the best of many scores flatters it."""
        if not self.best or "confirmed" in self.best:
            return
        state = self.folder.read_state(self.config, self.folder.best_checkpoint)
        if state.lateness.slow & _left_out_of(self.best):
            whole = self._evaluation_of(state, *self._play(state, is_last=True))
            if whole["mean_return"] is not None:
                self.best = whole | {"unanswered": self.best.get("unanswered", [])}
        clients = self.coordinator.members
        tasks = plan_to_act(Score, state, clients, fresh=True, interleaved=not self.repeats)
        if confirmed := self._confirmation(state, tasks):
            self.best = with_final_decisions(self.best, confirmed)
            bests.write_best_evaluation(self.folder, self.best)

    def _evaluation_of(
        self, state: State, reports: list[Report], failures: list[Failure]
    ) -> Record:
        self._play_references(state, reports, failures)
        evaluation: Record = self._summary(reports, failures) | {"round": state.round}
        for entry in evaluation["clients"] if self.confirms else ():
            entry.pop("decision", None)  # only fresh episodes can give that
        return evaluation

    def _play(self, state: State, is_last: bool) -> tuple[list[Report], list[Failure]]:
        """Return what comes of an evaluation. Slow clients play if it is last, or on target."""
        evaluate = partial(self.coordinator.evaluate, state, interleaved=self._takes_turns(is_last))
        members = self.coordinator.members
        slow = [client for client in members if client in state.lateness.slow]
        if is_last or not slow:
            return evaluate(members)
        reports, failures = evaluate([client for client in members if client not in slow])
        if not bests.reaches_target(self.config, self._summary(reports, failures)):
            return reports, failures + [Failure(client, TOO_SLOW, absent=True) for client in slow]
        slow_reports, slow_failures = evaluate(slow)
        return sorted(reports + slow_reports, key=attrgetter("client")), failures + slow_failures

    def _takes_turns(self, is_last: bool) -> bool:
        """Return whether an evaluation is one in which the controller plays too."""
        return is_last and not (self.confirms or self.repeats)

    def _confirmation(self, state: State, tasks: list[Score]) -> Record | None:
        """Return the summary of the fresh episodes, or None if no client played them."""
        send = self.coordinator.send
        answers, failures = send(tasks)
        reports = [report for report in answers if report.returns]
        if not (tried := tried_clients(reports, failures)):
            return None
        has_controller = self.references.plays.get("controller", {})
        clients = [client for client in tried if client in has_controller and self.repeats]
        references = {"controller": play_reference(send, state, "controller", clients, fresh=True)}
        return summarise(self.config, self.coordinator.clients, reports, failures, references)

    def _play_references(
        self, state: State, reports: list[Report], failures: list[Failure]
    ) -> None:
        if self.references.complete(state, reports, tried_clients(reports, failures)):
            write_references(self.folder, self.config, self.references.plays)

    def _summary(self, reports: list[Report], failures: list[Failure]) -> Record:
        clients = self.coordinator.clients
        plays = self.references.plays
        return summarise(self.config, clients, reports, failures, plays, self.repeats is not False)

    def _record(self, reports: list[Report], summary: Record) -> Record:
        trained = [r for r in reports if r.client not in held_out(self.config.population)]
        record: Record = {f"eval_{name}": mean for name, mean in endings(trained).items()}
        record |= records.evaluation_record(trained)
        if "breaking_clients" in summary:
            record["eval_breaking_clients"] = summary["breaking_clients"]
        if apart := summary.get("held_out"):
            record["held_out_return"] = apart["mean_return"]
            record["held_out_worst"] = apart["worst_return"]
        return record

    def _note_unanswered(self, evaluation: Record, slow: frozenset[int]) -> None:
        """Keep an evaluation that too few clients answered from counting against the patience."""
        if not self.best:
            return
        noted = self.best.get("unanswered", [])
        now = evaluation["round"]
        unanswered = [number for number in noted if number < now]
        silent = [each for each in evaluation.get("left_out", ()) if each["client"] not in slow]
        if not bests.is_answered(evaluation | {"left_out": silent}, self.best):
            unanswered.append(now)
        if unanswered != noted:
            self.best = self.best | {"unanswered": unanswered}
            bests.write_best_evaluation(self.folder, self.best)

    def _improves(self, evaluation: Record) -> bool:
        return bests.improves(evaluation, self.best, self.config.population.revoked)


class _Private(Scorer):
    """Keeps no best policy under differential privacy, since scores have no noise."""

    confirms = False

    def score_start(self, state: State) -> None:
        pass

    def has_new_best(self, state: State) -> bool:
        return False


class _Masked(Scorer):
    """A scorer that knows the sum of the clients' returns, and nothing of any one."""

    def _takes_turns(self, is_last: bool) -> bool:
        return self.config.safety.follows_controller  # each client judges its own limits

    def _confirmation(self, state: State, tasks: list[Score]) -> Record | None:
        tasks = [replace(task, interleaved=True) for task in tasks]
        reports, failures = self.coordinator.aggregation.evaluate(self.coordinator.send, tasks)
        return self._summary(reports, failures) if tried_clients(reports, failures) else None

    def _play_references(
        self, state: State, reports: list[Report], failures: list[Failure]
    ) -> None:
        pass

    def _summary(self, reports: list[Report], failures: list[Failure]) -> Record:
        summary = summarise(self.config, self.coordinator.clients, [], failures, {})
        if not reports:
            return summary | {"summed": []}
        [total] = reports
        summary |= endings(reports) | records.tallies(reports)
        sites = len(total.summed)
        if self.config.safety.limits:
            summary["breaking_clients"] = round(sites * total.metrics["breaks_limits"])
        if "deploys" in total.metrics:
            summary["deploying_clients"] = round(sites * total.metrics["deploys"])
        return summary | {"mean_return": total.metrics["return"], "summed": list(total.summed)}

    def _record(self, reports: list[Report], summary: Record) -> Record:
        return super()._record(reports, summary) | {"eval_worst": None}


def _left_out_of(evaluation: Record) -> set[int]:
    return {each["client"] for each in evaluation.get("left_out", ())}


def scorer_for(coordinator: Coordinator, folder: RunFolder, repeats: bool | None) -> Scorer:
    """Return the scorer that suits the run's privacy."""
    privacy = coordinator.config.privacy
    kind = _Private if privacy.epsilon else _Masked if privacy.secure_aggregation else Scorer
    return kind(coordinator, folder, repeats)
