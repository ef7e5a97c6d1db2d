"""What each run of a study has come to, read from its metrics."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from fedrac.store.metrics import read_metrics
from fedrac.study.folder import Manifest, StudyFolder, read_failure

MEASURES = {"final": "Final return", "area": "Area under the curve", "worst": "Worst client"}

Status = Literal["done", "failed", "unfinished"]


@dataclass(frozen=True)
class Result:
    status: Status
    error: str | None
    measures: dict[str, float]  # empty unless it is done
    spent: dict[str, int]  # rounds, steps and bytes so far
    curve: np.ndarray  # a row for each evaluation: round, steps, bytes and return
    left_out: int  # how often a client missed a round or an evaluation


def read_results(folder: StudyFolder, manifest: Manifest) -> list[list[Result]]:
    """By arm, and then by seed."""
    return [
        [read_result(folder.runs / run, arm.rounds) for run in arm.runs] for arm in manifest.arms
    ]


def read_result(run: Path, rounds: int) -> Result:
    spent = {"rounds": 0, "steps": 0, "bytes": 0}
    curve, worst, left_out = [], None, 0
    for record in read_metrics(run):
        if record["round"] > rounds:  # someone has resumed it past the study's end
            break
        traffic = spent["bytes"] + sum(record.get(way) or 0 for way in ("bytes_up", "bytes_down"))
        spent = {"rounds": record["round"], "steps": record["env_steps"], "bytes": traffic}
        left_out += len(record.get("left_out", ())) + len(record.get("eval_left_out", ()))
        if record.get("eval_return") is not None:
            curve.append([*spent.values(), record["eval_return"]])
            worst = record["eval_worst"]
    points, error = np.array(curve, float).reshape(-1, 4), read_failure(run)
    if spent["rounds"] < rounds or error:
        return Result("failed" if error else "unfinished", error, {}, spent, points, left_out)
    if worst is None or points[-1, 0] != rounds:
        error = "No client could be evaluated after the last round."
        return Result("failed", error, {}, spent, points, left_out)
    measures = {"final": float(points[-1, 3]), "area": float(points[:, 3].mean()), "worst": worst}
    return Result("done", None, measures, spent, points, left_out)


def scores(results: list[Result], measure: str) -> np.ndarray:
    """One for each seed, and NaN where the run is not done."""
    return np.array([result.measures.get(measure, np.nan) for result in results])
