"""Let a round go on at its quorum, and add a late change to a later one, at a discount.

A client can fall behind only in a round's first exchange, which holds its rollout. It then takes
all of its gradient steps alone. Its change joins the last exchange of the round in which it ends.
"""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from fedrac.config import Config
from fedrac.core.copying import changed
from fedrac.core.errors import BadInput
from fedrac.core.plugins import name_of
from fedrac.federation.outcomes import Failure, FailureCode, Report
from fedrac.federation.server.aggregation import Aggregation
from fedrac.federation.server.dispatch import Results, Send
from fedrac.federation.server.strategy_checks import overrides
from fedrac.federation.state import Lateness, State
from fedrac.federation.tasks import Collect, Task, Train
from fedrac.learners.protocol import Exchange
from fedrac.staleness.clocks import Clock
from fedrac.staleness.schedule import Arrival, Dropout, RoundSchedule, checksum_of

log = logging.getLogger("fedrac")

OWN_NETWORKS = ("starting_weights", "personal_parts", "private_parts")  # a strategy's methods
DRAWN_AGAIN = "its late task is given up, as no other client is free"
AS_RECORDED = "it failed here in the run that is replayed"


def discount(rounds_late: int) -> float:
    """Return the factor for a late change, as FedBuff has it."""
    return (1 + rounds_late) ** -0.5


class TimedAggregation(Aggregation):
    """Runs each exchange by a clock.

    Args:
        config: The run's settings.
        inner: The plain aggregation, or the one that compresses.
        clock: Says who falls behind, and when its report arrives.
    """

    def __init__(self, config: Config, inner: Aggregation, clock: Clock) -> None:
        self._staleness = config.federation.staleness
        if self._staleness and any(overrides(config, method) for method in OWN_NETWORKS):
            raise BadInput(
                "federation.staleness adds a late change to the shared networks, so not with the "
                f"strategy {name_of(config.federation.strategy)}, whose clients have their own."
            )
        self._inner = inner
        self._clock = clock
        self._warned: set[int] = set()
        self._late: dict[int, Train] = {}  # a start has exchanges before any round begins

    def begin_round(self, state: State) -> None:
        self._inner.begin_round(state)
        self._clock.begin_round(state)
        self._round = state.round + 1
        self._late = dict(state.lateness.tasks)
        self._slow = set(state.lateness.slow)
        self._schedule = RoundSchedule()

    def select(
        self, config: Config, state: State, proposed: list[int], absent: Collection[int]
    ) -> list[int]:
        return self._clock.choose(proposed)

    def exchange(self, send: Send, tasks: Sequence[Task]) -> Results:
        results = self._inner.exchange(partial(self._send_in_time, send), tasks)
        return results._replace(still_working=len(self._late))

    def release(
        self, state: State, results: Results, networks: Sequence[str], exchange: Exchange
    ) -> list[Report]:
        return [self._discounted(report) for report in results.reports]

    def end_round(self, state: State) -> State:
        lateness = self._clock.end_round(state, Lateness(self._late, frozenset(self._slow)))
        return replace(self._inner.end_round(state), lateness=lateness)

    def record(self, state: State) -> dict[str, object]:
        if not self._staleness:
            return self._clock.record(state)
        self._schedule.checksum = checksum_of(state)
        return self._clock.record(state) | {"schedule": self._schedule.model_dump()}

    def _send_in_time(
        self, send: Send, tasks: Sequence[Task]
    ) -> tuple[list[Report], list[Failure]]:
        """Run those `tasks` that are in time and, in a last exchange, the late ones that arrive."""
        first = tasks[0]
        if isinstance(first, Collect):  # for the pooled learner, which waits for all
            self._clock.wait(tasks, len(tasks))
        if not isinstance(first, Train) or first.rollout:
            return send(tasks)
        due = cast(list[Train], list(tasks))
        lost = [Failure(t.client, DRAWN_AGAIN) for t in due if self._late.pop(t.client, None)]
        due = self._leave_behind(due) if first.exchange.number == 0 else self._lenient(due)
        if first.exchange.last:
            due += self._arrivals()
        reports, failures = self._send_by_schedule(send, due, first.exchange.number)
        oldest = self._round - self._staleness
        failures += lost + [self._too_late(report) for report in reports if report.round < oldest]
        return [report for report in reports if report.round >= oldest], failures

    def _send_by_schedule(
        self, send: Send, tasks: list[Train], exchange: int
    ) -> tuple[list[Report], list[Failure]]:
        """Send `tasks`, but for any that a replay leaves out, and note who fails."""
        absent = self._clock.absent(exchange)
        reports, failures = send([task for task in tasks if task.client not in absent])
        # A replay finds out for itself who is excused.
        failed = absent.union(each.client for each in failures if each.code != FailureCode.EXCUSED)
        self._schedule.failed += [Dropout(client=c, exchange=exchange) for c in sorted(failed)]
        failures += [Failure(c, AS_RECORDED, code=FailureCode.EXCUSED) for c in sorted(absent)]
        return reports, failures

    def _leave_behind(self, tasks: list[Train]) -> list[Train]:
        """Return the round's first tasks that are in time, and let the others run on."""
        self._schedule.asked = [task.client for task in tasks]
        unawaited = self._clock.unawaited(tasks, self._slow)
        for task in tasks:
            if task.client in unawaited:
                self._let_run(task)
        awaited = self._lenient([task for task in tasks if task.client not in unawaited])
        behind = self._clock.wait(awaited, min(tasks[0].quorum, len(awaited)))
        for task in awaited:
            if task.client in behind:
                self._let_run(task)
            else:
                self._slow.discard(task.client)
        return [task for task in awaited if task.client not in behind]

    def _lenient(self, tasks: list[Train]) -> list[Train]:
        """Return `tasks` with the quorum that is left, as those still working count towards it."""
        return [changed(task, quorum=max(1, task.quorum - len(self._late))) for task in tasks]

    def _let_run(self, task: Train) -> None:
        whole = replace(task, exchange=Exchange(), ends_round=True) if not task.ends_round else task
        self._clock.begin_late(whole)
        self._late[task.client] = whole
        self._slow.add(task.client)
        self._schedule.behind.append(task.client)

    def _arrivals(self) -> list[Train]:
        """Return the late tasks that have ended. A client that has kept up is slow no longer."""
        arrived = self._clock.arrived(list(self._late.values()))
        tasks = [self._late.pop(client) for client in sorted(arrived & self._late.keys())]
        for task in tasks:
            rounds_late = self._round - task.round
            self._schedule.arrived.append(Arrival(client=task.client, rounds_late=rounds_late))
            if not rounds_late:
                self._slow.discard(task.client)
        return tasks

    def _too_late(self, report: Report) -> Failure:
        rounds_late = self._round - report.round
        cause = (
            f"its report came {rounds_late} rounds late, and federation.staleness is "
            f"{self._staleness}"
        )
        if report.client not in self._warned:
            self._warned.add(report.client)
            log.warning(
                f"Client {report.client}'s steps are wasted: {cause}. "
                f"With {2 * rounds_late} it would have room to spare."
            )
        return Failure(report.client, cause, absent=True)

    def _discounted(self, report: Report) -> Report:
        if report.round == self._round:
            return report
        factor = discount(self._round - report.round)
        return replace(report, changes={name: factor * x for name, x in report.changes.items()})
