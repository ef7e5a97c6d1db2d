"""Sum reports up as the entries of a line of metrics. docs/runs.md explains each."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from fedrac.config import Config
from fedrac.federation.messages import Failure, Report, Task, payload_bytes
from fedrac.federation.state import State

Record = dict[str, Any]


class Stage(NamedTuple):
    """One exchange of a round."""

    tasks: list[Task]
    reports: list[Report]
    failures: list[Failure]

    @property
    def clients(self) -> list[int]:
        """Those whose steps were learned from."""
        peers = {task.client: task.peers for task in self.tasks}
        return [client for r in self.reports for client in (r.client, *peers[r.client])]


def round_record(config: Config, state: State, stages: Sequence[Stage]) -> Record:
    record: Record = {
        "round": state.round,
        "env_steps": state.env_steps,
        "clients": stages[-1].clients,
    }
    for stage in stages:
        record |= _training_record(stage.reports)
    ups, downs = zip(*(_traffic(config, s.tasks, s.reports) for s in stages), strict=True)
    failures = [failure for stage in stages for failure in stage.failures]
    return record | {"bytes_up": sum(ups), "bytes_down": sum(downs), "left_out": left_out(failures)}


def _training_record(reports: Sequence[Report]) -> Record:
    """A mean over clients of the learner's metrics, and over episodes of the rest."""
    finished = [report for report in reports if "return" in report.metrics]
    names = {name for report in reports for name in report.metrics} - {"return", "episodes"}
    learned = sorted(name for name in names if not name.startswith("tally/"))
    return {
        "train_return": _per_episode(finished, "return") if finished else None,
        "episodes": int(sum(report.metrics.get("episodes", 0) for report in reports)),
        "unfinished": len(reports) - len(finished),
        **{f"train_{name}": mean for name, mean in tallies(finished).items()},
        **{name: fmean(r.metrics[name] for r in reports if name in r.metrics) for name in learned},
    }


def evaluation_record(reports: Sequence[Report]) -> Record:
    returns = [report.metrics["return"] for report in reports]
    return {f"eval_{name}": mean for name, mean in tallies(reports).items()} | {
        "eval_return": fmean(returns) if returns else None,
        "eval_worst": min(returns, default=None),
    }


def tallies(reports: Sequence[Report]) -> dict[str, float]:
    names = {name for report in reports for name in report.metrics if name.startswith("tally/")}
    return {name.removeprefix("tally/"): _per_episode(reports, name) for name in sorted(names)}


def left_out(failures: Sequence[Failure]) -> list[Record]:
    return [{"client": failure.client, "cause": failure.cause} for failure in failures]


def _traffic(config: Config, tasks: Sequence[Task], reports: Sequence[Report]) -> tuple[int, int]:
    """Bytes up and down. The reference modes count what they would move between real sites."""
    if config.federation.mode == "alone":
        return 0, 0
    if config.federation.mode == "pooled" and (spaces := tasks[0].spaces):
        actions = len(spaces.actions.choices) or spaces.actions.outputs
        step_bytes = 4 * (spaces.observation_size + actions + 1)
        actor_bytes = tasks[0].weights["actor"].nbytes
        return reports[0].steps * step_bytes, (1 + len(tasks[0].peers)) * actor_bytes
    return sum(map(payload_bytes, reports)), sum(map(payload_bytes, tasks))


def _per_episode(reports: Sequence[Report], name: str) -> float:
    episodes = [max(1.0, report.metrics.get("episodes", 1)) for report in reports]
    return fmean([report.metrics.get(name, 0) for report in reports], episodes)
