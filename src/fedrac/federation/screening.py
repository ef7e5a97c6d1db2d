"""Keep the reports that answer their tasks. Nothing else may reach the model."""

import math
from collections.abc import Sequence

import numpy as np

from fedrac.config import Config
from fedrac.federation.outcomes import Failure, FailureCode, Outcome, Report
from fedrac.federation.tasks import Task

LARGEST_WEIGHT = 1e12  # far past any that learns, and far short of an overflow


def screen(
    tasks: Sequence[Task], outcomes: Sequence[Outcome], config: Config
) -> tuple[list[Report], list[Failure]]:
    """Return the sound reports and the failures, each sorted by client.

    Args:
        tasks: What was asked. A client that brought no outcome has a failure too.
        outcomes: What came back, in any order.
        config: The run's settings.
    """
    asked = {task.client: task for task in tasks}
    sound: dict[int, Report] = {}
    failures = []
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            failures.append(outcome)
        elif failure := failure_in(asked.get(outcome.client), outcome, config):
            failures.append(failure)
        elif outcome.client in sound:
            failures.append(Failure(outcome.client, "its report came twice; the copy is left out"))
        else:
            sound[outcome.client] = outcome
    silent = asked.keys() - sound.keys() - {failure.client for failure in failures}
    failures += [Failure(client, "no report came") for client in silent]
    return [sound[client] for client in sorted(sound)], sorted(failures, key=lambda f: f.client)


def failure_in(task: Task | None, report: Report, config: Config) -> Failure | None:
    """Return the failure that `report` amounts to, or None if it answers `task` soundly."""
    if task is None or (report.kind, report.round) != (task.kind, task.round):
        answered = f"a task to {report.kind} in round {report.round}"
        return Failure(report.client, f"its report is stale: it answers {answered}")
    if sign := _sign_of_divergence(report):
        return diverged(report.client, sign)
    if task.step:  # the client has screened what is under the mask
        fault = None if report.payloads else "its report is not a part of a masked sum"
    else:
        fault = task.fault_in(report, config)
    return Failure(report.client, fault) if fault else None


def diverged(client: int, sign: str) -> Failure:
    """Return the failure of a client whose training has diverged, as `sign` shows."""
    return Failure(client, f"training diverged: {sign}", code=FailureCode.DIVERGED)


def _sign_of_divergence(report: Report) -> str | None:
    for name, change in report.changes.items():
        if not np.abs(change).max(initial=0) < LARGEST_WEIGHT:
            return f"its {name}'s weights are not finite, or past {LARGEST_WEIGHT:g}"
    for name, value in report.metrics.items():
        if not math.isfinite(value):
            return f"its {name} is not finite"
    return None
