"""Run Optuna's trials in waves, and stop those that fall behind.

A trial is an ordinary run, which is resumed from rung to rung. Optuna's choices follow from the
seed and the scores, so a search resumes by being played again over the runs that it left.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fedrac.config.layers import Table
from fedrac.config.tags import with_values
from fedrac.core.errors import BadInput, import_extra
from fedrac.store.folder import RunFolder
from fedrac.store.metrics import read_metrics
from fedrac.study.arms import Variant, variant_of
from fedrac.study.folder import read_failure
from fedrac.study.plan import Job
from fedrac.study.reuse import standing_of
from fedrac.study.spec import Spec
from fedrac.study.tuning.space import Tuning, suggest

RUNGS = (0.25, 0.5, 1.0)  # shares of the rounds. At each but the last, the worse half stops
SCORES = {"final": "eval_return", "worst": "eval_worst"}


@dataclass
class Trial:
    number: int
    settings: Table
    status: Literal["running", "done", "pruned", "failed"] = "running"
    scores: dict[int, float] = field(default_factory=dict)  # by the rounds done
    folder: str = ""
    error: str = ""

    @property
    def score(self) -> float | None:
        return self.scores[max(self.scores)] if self.scores else None


class Search:
    def __init__(
        self, spec: Spec, tuning: Tuning, runs: Path, finish: Callable[[Sequence[Job]], None]
    ) -> None:
        """`finish` brings each job's run to that job's last round."""
        self.spec, self.tuning, self.runs, self.finish = spec, tuning, runs, finish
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
        asked = [self._study.ask() for _ in range(size)]
        trials = [Trial(a.number, suggest(a, self.tuning.space, self.start)) for a in asked]
        variants = {trial.number: self._variant(trial) for trial in trials}
        total = self.start.federation.rounds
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
        return trials

    def _variant(self, trial: Trial) -> Variant | None:
        try:
            variant = variant_of(self.spec, {}, self.spec.overrides | trial.settings)
        except BadInput as error:
            trial.status, trial.error = "failed", str(error)
            return None
        trial.folder = variant.identity
        return variant

    def _climb(self, running: Sequence[tuple[Trial, Variant]], rounds: int) -> None:
        """Train each trial on to `rounds`, unless an earlier search has."""
        jobs = {
            trial.folder: Job(
                f"trial {trial.number}",
                with_values(variant.config, {"federation.rounds": rounds}),
                self.runs / trial.folder,
            )
            for trial, variant in running
        }
        self.finish([job for job in jobs.values() if not _has_ended(job)])
        for trial, _ in running:
            path = self.runs / trial.folder
            score = self._score(path, rounds) if _reached(path, rounds) else None
            if score is None:
                trial.status, trial.error = "failed", read_failure(path) or "It has no score."
            else:
                trial.scores[rounds] = score

    def _score(self, run: Path, rounds: int) -> float | None:
        """None for a run that lost clients in that evaluation, which would flatter it."""
        name = SCORES[self.tuning.measure]
        evaluated = [line for line in read_metrics(run) if name in line and line["round"] <= rounds]
        return None if not evaluated or "eval_left_out" in evaluated[-1] else evaluated[-1][name]

    def _judge(self, trials: Sequence[Trial], rounds: int, last: bool) -> None:
        """Optuna's median pruner looks only at finished trials, of which a first wave has none."""
        rivals = [t.intermediate_values.get(rounds) for t in self._study.get_trials(deepcopy=False)]
        scores = [score for score in rivals if score is not None]
        for trial in (trial for trial in trials if trial.status == "running"):
            if last:
                trial.status = "done"
            elif trial.scores[rounds] < statistics.median(scores):
                trial.status = "pruned"


def _has_ended(job: Job) -> bool:
    return _reached(job.path, job.config.federation.rounds) or read_failure(job.path) is not None


def _reached(run: Path, rounds: int) -> bool:
    """Whether the run has been through that rung, and has saved it."""
    folder = RunFolder(run)
    if not folder.checkpoint.exists():
        return False
    asked = folder.read_config().federation.rounds
    return asked > rounds or (asked == rounds and standing_of(run, rounds, False) == "finished")
