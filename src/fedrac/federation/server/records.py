"""Sum reports up as the entries of a line of metrics. docs/runs.md explains each."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from fedrac.federation.outcomes import Failure, Report
from fedrac.federation.server.dispatch import Results
from fedrac.federation.state import State

Record = dict[str, Any]

COUNTED = {"return", "episodes", "unfinished"}


def round_record(state: State, all_results: Sequence[Results]) -> Record:
    """Return a round's line of metrics, from what came of its exchanges and the state after it."""
    clients = all_results[-1].clients
    record = {"round": state.round, "env_steps": state.env_steps, "clients": clients}
    for results in all_results:
        if all(task.exchange.last for task in results.tasks):
            record |= training_record(results.reports)
    return record | {
        "bytes_up": sum(results.bytes_up for results in all_results),
        "bytes_down": sum(results.bytes_down for results in all_results),
        "left_out": left_out([failure for each in all_results for failure in each.failures]),
    }


def training_record(reports: Sequence[Report]) -> Record:
    """Return the learner's metrics as means over clients, and the rest over episodes."""
    finished = [report for report in reports if "return" in report.metrics]
    names = {name for report in reports for name in report.metrics} - COUNTED
    learned = sorted(name for name in names if not name.startswith("tally/"))
    return {
        "train_return": _per_episode(finished, "return") if finished else None,
        "episodes": int(sum(report.metrics.get("episodes", 0) for report in reports)),
        "unfinished": int(
            sum(r.metrics.get("unfinished", "return" not in r.metrics) for r in reports)
        ),
        **{f"train_{name}": mean for name, mean in tallies(finished).items()},
        **{name: fmean(r.metrics[name] for r in reports if name in r.metrics) for name in learned},
    }


def evaluation_record(reports: Sequence[Report]) -> Record:
    """Return the mean and the worst of the clients' returns, and their tallies."""
    returns = [report.metrics["return"] for report in reports]
    return {f"eval_{name}": mean for name, mean in tallies(reports).items()} | {
        "eval_return": fmean(returns) if returns else None,
        "eval_worst": min(returns, default=None),
    }


def tallies(reports: Sequence[Report]) -> dict[str, float]:
    """Return the mean of each of the environment's own counts, over all episodes."""
    names = {name for report in reports for name in report.metrics if name.startswith("tally/")}
    return {name.removeprefix("tally/"): _per_episode(reports, name) for name in sorted(names)}


def left_out(failures: Sequence[Failure]) -> list[Record]:
    """Return the failures as the metrics list them."""
    return [{"client": failure.client, "cause": failure.cause} for failure in failures]


def _per_episode(reports: Sequence[Report], name: str) -> float:
    episodes = [max(1.0, report.metrics.get("episodes", 1)) for report in reports]
    return fmean([report.metrics.get(name, 0) for report in reports], episodes)
