"""Whether what a run's folder holds can stand, be carried on, or has to be run again."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from fedrac.core.errors import BadInput
from fedrac.core.files import numbered
from fedrac.store.checkpoint import load_checkpoint
from fedrac.store.folder import RunFolder
from fedrac.store.metrics import unbroken_metrics
from fedrac.store.provenance import Stage, read_stages, versions

log = logging.getLogger("fedrac")

Standing = Literal["finished", "unfinished", "cut", "stale", "changed", "lost"]
RUN_AGAIN = {
    "cut": "has lost lines of its metrics",
    "stale": "was made with other software",
    "changed": "was made before its environment changed",
    "lost": "had clients left out",
}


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
