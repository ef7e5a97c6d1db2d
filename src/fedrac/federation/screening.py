"""Keep the reports that answer their tasks. Nothing else may reach the model."""

import math
from collections.abc import Sequence

import numpy as np

from fedrac.core.moments import Moments, Statistics
from fedrac.federation.messages import Failure, FailureCode, Outcome, Report, Task

LARGEST_WEIGHT = 1e12  # far past any that learns, and far short of an overflow
LARGEST_MOMENT = 1e35  # within float32, in which they are used


def screen(
    tasks: Sequence[Task], outcomes: Sequence[Outcome], steps: int, plays: int = 1
) -> tuple[list[Report], list[Failure]]:
    """Return the sound reports and the failures, each sorted by client.

    Args:
        tasks: What was asked. A client that brought no outcome has a failure too.
        outcomes: What came back, in any order.
        steps: The steps of one play of a rollout.
        plays: How often a rollout is played: twice with twins.
    """
    asked = {task.client: task for task in tasks}
    sound: dict[int, Report] = {}
    failures = []
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            failures.append(outcome)
        elif failure := failure_in(asked.get(outcome.client), outcome, steps, plays):
            failures.append(failure)
        elif outcome.client in sound:
            failures.append(Failure(outcome.client, "its report came twice; the copy is left out"))
        else:
            sound[outcome.client] = outcome
    silent = asked.keys() - sound.keys() - {failure.client for failure in failures}
    failures += [Failure(client, "no report came") for client in silent]
    return [sound[client] for client in sorted(sound)], sorted(failures, key=lambda f: f.client)


def failure_in(task: Task | None, report: Report, steps: int, plays: int) -> Failure | None:
    """Return the failure that `report` amounts to, or None if it answers `task` soundly."""
    if task is None or (report.kind, report.round) != (task.kind, task.round):
        answered = f"a task to {report.kind} in round {report.round}"
        return Failure(report.client, f"its report is stale: it answers {answered}")
    if sign := _sign_of_divergence(report):
        return diverged(report.client, sign)
    if fault := _fault_in(task, report, steps, plays):
        return Failure(report.client, fault)
    return None


def diverged(client: int, sign: str) -> Failure:
    """Return the failure of a client whose training has diverged, as `sign` shows."""
    return Failure(client, f"training diverged: {sign}", code=FailureCode.DIVERGED)


def _sign_of_divergence(report: Report) -> str | None:
    for name, weights in report.weights.items():
        if not np.abs(weights).max(initial=0) < LARGEST_WEIGHT:
            return f"its {name}'s weights are not finite, or past {LARGEST_WEIGHT:g}"
    for name, value in report.metrics.items():
        if not math.isfinite(value):
            return f"its {name} is not finite"
    return None


def _fault_in(task: Task, report: Report, steps: int, plays: int) -> str | None:
    if task.step:  # the client has screened what is under the mask
        return None if report.parcels else "its report is not a part of a masked sum"
    if task.kind == "describe":
        return None if report.spaces else "its report has no spaces"
    if _shapes(report.weights) != _shapes({name: task.weights[name] for name in task.steering}):
        return "its weights have the wrong shape"
    if not all(map(math.isfinite, report.returns)):
        return "its returns are not finite"
    if missing := _required_metrics(task, report) - report.metrics.keys():
        return f"its report has no {min(missing)}"
    if task.kind not in ("calibrate", "demonstrate", "collect", "train"):
        return None
    most = plays * task.settings.get("steps", steps)
    if not 0 < report.steps <= (len(task.rollout.steps.rewards) if task.rollout else most):
        return f"its report counts {report.steps} steps"
    if task.kind == "demonstrate" and not _are_actions(report.actions, task, report.steps):
        return "the moments of its actions are misshapen, or not finite"
    return (
        _statistics_fault(task.statistics, report.statistics, report.steps)
        if task.wants_moments
        else None
    )


def _required_metrics(task: Task, report: Report) -> set[str]:
    if task.kind == "evaluate" or report.returns:
        return {"return"}
    if task.kind == "demonstrate":
        return {"mean_reward", "mean_value"}
    if "actor" not in task.steering or not task.turn.last:
        return set()
    return {"imitation_error" if task.kind == "imitate" else "kl"}


def _are_actions(moments: Moments | None, task: Task, steps: int) -> bool:
    if not moments or not moments.mean.shape == moments.variance.shape == (len(task.exploration),):
        return False
    sizes = np.concatenate([abs(moments.mean), moments.variance])
    return bool(moments.count == steps and 0 <= sizes.min() <= sizes.max() < LARGEST_MOMENT)


def _statistics_fault(
    sent: Statistics | None, received: Statistics | None, steps: int
) -> str | None:
    if not (sent and received) or [a.shape for a in sent.parts] != [
        a.shape for a in received.parts
    ]:
        return "its statistics have the wrong shape"
    seen = received.observations
    returns = received.returns
    sizes = np.concatenate([abs(seen.mean), seen.variance, [abs(returns.mean), returns.variance]])
    if not (
        seen.count == returns.count == steps and 0 <= sizes.min() <= sizes.max() < LARGEST_MOMENT
    ):
        return "its statistics are not finite, or are not those of its steps"
    return None


def _shapes(arrays: dict[str, np.ndarray]) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    return {name: (array.shape, array.dtype) for name, array in arrays.items()}
