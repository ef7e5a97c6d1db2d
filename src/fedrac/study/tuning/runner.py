"""Run a search's trials, and decide which of an earlier command's are run again."""

import logging
from collections.abc import Sequence
from pathlib import Path

from fedrac.config import Config
from fedrac.store.folder import RunFolder
from fedrac.store.metrics import read_metrics
from fedrac.study.plan import Job
from fedrac.study.replay import UNKNOWN_CHANGES, Episodes, compare_replays, record_replays
from fedrac.study.reuse import set_aside, standing_of
from fedrac.study.runner import follow, launched, replay_in_workers

log = logging.getLogger("fedrac")


class Runner:
    """Runs the trials of the search in `folder`, and keeps their warnings for its report."""

    def __init__(self, folder: Path, workers: int | None, progress: bool) -> None:
        self.folder = folder
        self.workers = workers
        self.progress = progress
        self.warnings: list[str] = []
        self._prepared: set[Path] = set()

    def prepare(self, jobs: Sequence[Job]) -> None:
        """Set aside what an earlier command left of these trials, if it cannot be trusted."""
        new = {job.path: job for job in jobs if job.path not in self._prepared}
        self._prepared.update(new)
        replays = compare_replays(self.folder, list(new.values()), self._replay)
        for run in new:
            if run in replays.changed:
                set_aside(run, "changed")
            elif _is_cut(run):
                set_aside(run, "cut")
            else:
                retry_if_lost(run)
        record_replays(self.folder, replays.today)
        if replays.unknown and UNKNOWN_CHANGES not in self.warnings:
            log.warning(UNKNOWN_CHANGES)
            self.warnings.append(UNKNOWN_CHANGES)

    def finish(self, jobs: Sequence[Job]) -> None:
        """Bring each job's run to that job's last round, even if it has failed before."""
        with launched(jobs, self.workers, None) as endings:
            self.warnings += follow(jobs, endings, 0, self.progress)

    def _replay(self, configs: Sequence[Config]) -> list[Episodes]:
        return replay_in_workers(self.workers, configs)


def retry_if_lost(run: Path) -> None:
    """Set aside a run whose clients were left out, as in an outage, so that it is run again.

    A run that only trained without some clients gets one more try, as it may be the cause itself.
    """
    records = list(read_metrics(run))
    lacks_scores = any(record.get("eval_left_out") for record in records)
    lacks_updates = any(record.get("left_out") for record in records)
    was_retried = run.with_name(f"{run.name}.lost").exists()
    if lacks_scores or (lacks_updates and not was_retried):
        set_aside(run, "lost")


def _is_cut(run: Path) -> bool:
    folder = RunFolder(run)
    if not folder.checkpoint.exists():
        return False
    return standing_of(run, folder.read_config().federation.rounds, False) == "cut"
