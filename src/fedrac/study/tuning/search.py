"""Run Optuna's trials in waves, and stop those that fall behind.

A trial is an ordinary run, which is resumed from rung to rung. Optuna's choices follow from the
seed and the scores, so a search resumes by being played again over the runs that it left.
"""

import logging
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fedrac.config import Config
from fedrac.config.base import with_values
from fedrac.config.layers import Table
from fedrac.core.errors import BadInput, import_extra
from fedrac.store.folder import RunFolder
from fedrac.store.metrics import read_metrics
from fedrac.study.arms import Variant, variant_of
from fedrac.study.findings import Endings
from fedrac.study.folder import read_failure
from fedrac.study.plan import Job
from fedrac.study.replay import UNKNOWN_CHANGES, Episodes, compare_replays, record_replays
from fedrac.study.results import evaluation_in, set_aside, standing_of
from fedrac.study.runner import follow, launched, replay_in_workers
from fedrac.study.spec import Spec
from fedrac.study.tuning.space import Tuning, count_choices, suggest

log = logging.getLogger("fedrac")


RUNGS = (0.25, 0.5, 1.0)  # shares of the rounds. At each but the last, the worse half stops
SCORES = {"final": "return", "worst": "worst"}
MOST_DRAWS = 100  # in search of settings that no trial has had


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


@dataclass
class Trial:
    """One set of settings that the search has tried."""

    number: int
    settings: Table
    status: Literal["running", "done", "pruned", "failed"] = "running"
    scores: dict[int, float] = field(default_factory=dict)  # by the rounds done
    folder: str = ""
    error: str = ""
    endings: Endings | None = None  # at its latest rung

    @property
    def score(self) -> float | None:
        return self.scores[max(self.scores)] if self.scores else None


class Search:
    """Proposes trials in waves, and prunes those that fall behind."""

    def __init__(self, spec: Spec, tuning: Tuning, runs: Path, runner: Runner) -> None:
        self.spec = spec
        self.tuning = tuning
        self.runs = runs
        self.runner = runner
        self._tried: list[Table] = []  # each trial's settings
        self.start = variant_of(spec, {}, spec.overrides).config
        self._optuna = optuna = import_extra("optuna", "tune")
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(
                seed=self.start.seed % 2**32, n_startup_trials=tuning.wave
            ),
        )

    def wave(self, size: int) -> list[Trial]:
        asked, trials = zip(*(self._ask() for _ in range(size)), strict=True)
        variants = {trial.number: self._variant(trial) for trial in trials}
        total = self.start.federation.rounds
        self.runner.prepare([self._job(t, v, total) for t in trials if (v := variants[t.number])])
        for rounds in sorted({math.ceil(share * total) for share in RUNGS}):
            running = [
                (t, v) for t in trials if t.status == "running" and (v := variants[t.number])
            ]
            self._climb(running, rounds)
            for trial, optunas in zip(trials, asked, strict=True):
                if rounds in trial.scores:
                    optunas.report(trial.scores[rounds], rounds)
            self._judge([trial for trial, _ in running], rounds, last=rounds == total)
        states = self._optuna.trial.TrialState
        for trial, optunas in zip(trials, asked, strict=True):
            state = {"done": states.COMPLETE, "pruned": states.PRUNED, "failed": states.FAIL}
            score = trial.score if trial.status == "done" else None
            self._study.tell(optunas, score, state[trial.status])
        return list(trials)

    def _ask(self) -> tuple[Any, Trial]:
        """Return Optuna's next trial and ours. Settings are repeated only if no others are left."""
        has_others = len(self._tried) < count_choices(self.tuning.space, self.start)
        for draw in range(1, MOST_DRAWS + 1):
            asked = self._study.ask()
            settings = suggest(asked, self.tuning.space, self.start)
            if settings not in self._tried or not has_others or draw == MOST_DRAWS:
                break
            self._study.tell(asked, state=self._optuna.trial.TrialState.FAIL)  # which it ignores
        self._tried.append(settings)
        return asked, Trial(len(self._tried) - 1, settings)

    def _variant(self, trial: Trial) -> Variant | None:
        try:
            variant = variant_of(self.spec, {}, self.spec.overrides | trial.settings)
        except BadInput as error:
            trial.status = "failed"
            trial.error = str(error)
            return None
        trial.folder = variant.identity
        return variant

    def _job(self, trial: Trial, variant: Variant, rounds: int) -> Job:
        path = self.runs / trial.folder
        return Job(f"trial {trial.number}", _stopping_at(variant.config, rounds), path)

    def _climb(self, running: Sequence[tuple[Trial, Variant]], rounds: int) -> None:
        """Train each trial on to `rounds`, unless an earlier search has."""
        jobs = {trial.folder: self._job(trial, variant, rounds) for trial, variant in running}
        self.runner.finish([job for job in jobs.values() if not _reached(job.path, rounds)])
        for trial, _ in running:
            path = self.runs / trial.folder
            lines = read_metrics(path) if _reached(path, rounds) else ()
            evaluation = evaluation_in(next((x for x in lines if x["round"] == rounds), {}))
            score = evaluation[SCORES[self.tuning.measure]]
            if evaluation["left_out"]:  # their absence would flatter it
                trial.status = "failed"
                trial.error = f"{len(evaluation['left_out'])} of its clients could not be scored."
            elif score is None:
                trial.status = "failed"
                trial.error = read_failure(path) or "It has no score."
            else:
                trial.scores[rounds] = score
                trial.endings = Endings.of([evaluation])

    def _judge(self, trials: Sequence[Trial], rounds: int, last: bool) -> None:
        """Optuna's median pruner looks only at finished trials, of which a first wave has none."""
        rivals = [t.intermediate_values.get(rounds) for t in self._study.get_trials(deepcopy=False)]
        scores = [score for score in rivals if score is not None]
        for trial in (trial for trial in trials if trial.status == "running"):
            if last:
                trial.status = "done"
            elif trial.scores[rounds] < statistics.median(scores):
                trial.status = "pruned"


def winner_of(trials: Sequence[Trial]) -> Trial:
    """Return the best finished trial that does not owe its score to early endings or cuts."""
    done = [trial for trial in trials if trial.status == "done"]
    ranked = sorted(done, key=lambda trial: trial.score or 0, reverse=True)
    rivals = [trial.endings for trial in done if trial.endings]

    def is_flattered(own: Endings | None) -> bool:
        return own is not None and any(
            own.escapes_costs_of(rival) or own.gains_by_cuts_over(rival) for rival in rivals
        )

    return next((trial for trial in ranked if not is_flattered(trial.endings)), ranked[0])


def _stopping_at(config: Config, rounds: int) -> Config:
    """Return settings that stop at a rung, but keep the schedule of the whole run."""
    derived = {key: value for key, value in config.derived.items() if key != "analysis.horizon"}
    return with_values(config, {"federation.rounds": rounds, "derived": derived})


def _reached(run: Path, rounds: int) -> bool:
    """Return whether the run has done so many rounds, and has saved them."""
    folder = RunFolder(run)
    if not folder.checkpoint.exists():
        return False
    asked = folder.read_config().federation.rounds
    if asked != rounds:
        return asked > rounds
    return standing_of(run, rounds, False) in ("finished", "lost") and not read_failure(run)
