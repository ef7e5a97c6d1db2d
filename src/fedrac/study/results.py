"""What each run of a study has come to, and whether its folder can stand or must be run again."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fedrac.core.errors import BadInput
from fedrac.core.files import numbered
from fedrac.store.checkpoint import load_checkpoint
from fedrac.store.folder import RunFolder
from fedrac.store.metrics import unbroken_metrics
from fedrac.store.provenance import Stage, read_stages, versions
from fedrac.study.folder import Arm, Manifest, StudyFolder, read_failure

Status = Literal["done", "failed", "unfinished"]
Entry = dict[str, Any]

log = logging.getLogger("fedrac")

TIME = "simulated_time"  # which a run has if its clients have speeds

Standing = Literal["finished", "unfinished", "cut", "stale", "changed", "lost"]
RUN_AGAIN = {
    "cut": "has lost lines of its metrics",
    "stale": "was made with other software",
    "changed": "was made before its environment changed",
    "lost": "had clients left out",
}


@dataclass
class Result:
    """What one run has come to so far."""

    status: Status = "unfinished"
    error: str | None = None
    measures: dict[str, float] = field(default_factory=dict)  # empty unless it is done
    spent: dict[str, Any] = field(default_factory=lambda: {"rounds": 0, "steps": 0, "bytes": 0})
    evaluations: list[Entry] = field(default_factory=list)
    clients: list[Entry] = field(default_factory=list)  # as in the last evaluation.json
    left_out: int = 0  # how often a client missed a round or an evaluation
    stages: list[Stage] = field(default_factory=list)
    stale: str | None = None  # the other software that made it

    @property
    def curve(self) -> np.ndarray:
        """Return a row for each evaluation: round, steps, bytes and return."""
        columns = ("round", "steps", "bytes", "return")
        return np.array([[point[name] for name in columns] for point in self.evaluations], float)

    @property
    def clients_scored(self) -> int | None:
        return self.evaluations[-1]["clients_scored"] if self.status == "done" else None


def read_results(folder: StudyFolder, manifest: Manifest) -> list[list[Result]]:
    """Return every run's result, by arm and then by seed."""
    return [
        [read_result(folder.runs / run, arm, manifest) for run in arm.runs] for arm in manifest.arms
    ]


def read_result(run: Path, arm: Arm, manifest: Manifest) -> Result:
    """Return the result of the run in the folder `run`, finished or not."""
    result = _progress(run, arm)
    result.stages = read_stages(run)
    result.error = read_failure(run)
    if result.spent["rounds"]:
        result.stale = why_stale(result.stages, manifest.versions)
    if result.spent["rounds"] == arm.rounds and not result.error:
        if result.evaluations and result.evaluations[-1]["round"] == arm.rounds:
            result.status = "done"
            result.clients = _clients(run, arm.rounds)
            result.measures = _measures(result, manifest.reporting.fail_below)
        else:
            result.error = "No client could be evaluated after the last round."
    if result.error:
        result.status = "failed"
    return result


def scores(results: list[Result], measure: str) -> np.ndarray:
    """Return a measure for each seed, with NaN where the run is not done."""
    return np.array([result.measures.get(measure, np.nan) for result in results])


def _progress(run: Path, arm: Arm) -> Result:
    """Read a run's metrics up to the study's last round, as it may have been resumed past it."""
    result = Result()
    for number, record in enumerate(unbroken_metrics(run, arm.rounds), start=1):
        sent = result.spent["bytes"] + record.get("bytes_up", 0) + record.get("bytes_down", 0)
        steps = record.get("env_steps", 0)
        unscored = len(record.get("eval_left_out", ()))
        time = {TIME: record[TIME]} if TIME in record else {}
        result.spent = {"rounds": number, "steps": steps, "bytes": sent} | time
        result.left_out += len(record.get("left_out", ())) + unscored
        if record.get("eval_return") is not None:
            scored = arm.settings["population.clients"] - unscored
            point = {"round": number, "steps": steps, "bytes": sent, "clients_scored": scored}
            result.evaluations.append(point | time | evaluation_in(record))
    return result


def evaluation_in(record: Entry) -> Entry:
    """Return what a line of metrics says of that round's policy."""
    names = ("return", "worst", "episode_length", "early_terminations", "cut")
    left_out = {absence["client"] for absence in record.get("eval_left_out", ())}
    return {name: record.get(f"eval_{name}") for name in names} | {"left_out": left_out}


def _clients(run: Path, last_round: int) -> list[Entry]:
    evaluation = RunFolder(run).read_evaluation() or {}
    if evaluation.get("round") != last_round:
        return []
    absent = [
        {"id": entry["client"], "left_out": entry["cause"]}
        for entry in evaluation.get("left_out", ())
    ]
    return sorted(evaluation["clients"] + absent, key=lambda client: client["id"])


def _measures(result: Result, fail_below: float | None) -> dict[str, float]:
    curve = result.curve[:, -1]
    trained = (client for client in result.clients if not client.get("held_out"))
    returns = np.array([client["return"] for client in trained if "return" in client])
    measures = {
        "final": float(curve[-1]),
        "area": float(curve.mean()),
    }
    if (worst := result.evaluations[-1]["worst"]) is not None:  # a masked sum has none
        measures["worst"] = worst
    if returns.size:
        measures["median"] = float(np.median(returns))
    if returns.size and fail_below is not None:
        measures["failing"] = float(np.mean(returns < fail_below))
    return {name: value for name, value in measures.items() if value is not None}


def standing_of(run: Path, rounds: int, rerun_stale: bool) -> Standing:
    """Return whether a run is finished, can be carried on, or must be run again.

    A kill can leave the checkpoint behind the metrics, but never ahead of them.
    """
    folder = RunFolder(run)
    try:
        saved = load_checkpoint(folder.checkpoint).round if folder.checkpoint.exists() else None
    except BadInput:
        return "unfinished"  # resuming will say what is wrong with the checkpoint
    due = rounds if saved is None else min(saved, rounds)
    logged = 0
    last = {}
    for last in unbroken_metrics(run, due):
        logged = last["round"]
    if logged < due:
        return "cut" if saved or folder.policy.exists() else "unfinished"
    if rerun_stale and logged and why_stale(read_stages(run), versions()):
        return "stale"
    if logged < rounds:
        return "unfinished"
    if last.get("eval_left_out") and last.get("eval_return") is None:  # as in an outage
        return "lost"
    return "finished" if folder.evaluation.exists() else "cut"


def set_aside(run: Path, why: Standing) -> None:
    """Rename a run's folder, as to KEY.stale, so that it can be run again and nothing is lost."""
    places = map(run.with_name, numbered(f"{run.name}.{why}"))
    kept = run.rename(next(place for place in places if not place.exists()))
    log.warning(f"A run that {RUN_AGAIN[why]} is run again. The old one is now {kept}.")


def why_stale(stages: Sequence[Stage], current: Mapping[str, str]) -> str | None:
    """Name the other software that made some of the run's rounds, or return None."""
    if not current:
        return None
    if not stages or stages[0].first_round > 1:
        return "an earlier fedrac"
    others = {
        f"{name} {version}"
        for stage in stages
        for name, version in stage.versions.items()
        if current.get(name, version) != version
    }
    return ", ".join(sorted(others)) or None
