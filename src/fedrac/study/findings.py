"""A study's results, arranged by population and compared in pairs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedrac.study.arms import label
from fedrac.study.folder import Arm, Manifest
from fedrac.study.results import MEASURES, Result, scores
from fedrac.study.statistics import Interval, mean_interval, paired_difference


@dataclass(frozen=True, eq=False)
class ArmResults:
    """An arm, with a result for each seed."""

    arm: Arm
    results: list[Result]

    @property
    def done(self) -> list[Result]:
        return [result for result in self.results if result.status == "done"]

    def interval(self, measure: str) -> Interval:
        return mean_interval(scores(self.results, measure))

    def spent(self, what: str) -> float:
        """The mean "steps" or "bytes" of a finished run."""
        return float(np.mean([run.spent[what] for run in self.done])) if self.done else np.nan

    def curves(self) -> np.ndarray:
        """[finished run, evaluation, column], at the rounds that all of them evaluated."""
        curves = [result.curve for result in self.done]
        rounds = functools.reduce(np.intersect1d, (curve[:, 0] for curve in curves))
        return np.array([curve[np.isin(curve[:, 0], rounds)] for curve in curves])


@dataclass(frozen=True)
class Comparison:
    outcome: ArmResults
    baseline: ArmResults
    against: str  # the baseline's label, less what the arm's own says already
    differences: dict[str, Interval]  # by measure


@dataclass(frozen=True)
class Panel:
    """All that belongs to one population. Nothing is compared across panels."""

    title: str
    outcomes: list[ArmResults]
    comparisons: list[Comparison]


def count_verdicts(manifest: Manifest) -> int:
    """Those that were planned, so that the correction does not depend on what has finished."""
    return len(manifest.pairs) * len(MEASURES)


def find(manifest: Manifest, results: Sequence[list[Result]]) -> list[Panel]:
    outcomes = [ArmResults(arm, row) for arm, row in zip(manifest.arms, results, strict=True)]
    comparisons = [
        _compare(outcomes[arm], outcomes[baseline], manifest) for arm, baseline in manifest.pairs
    ]
    return [
        Panel(
            title,
            [outcome for outcome in outcomes if outcome.arm.population == title],
            [pair for pair in comparisons if pair.outcome.arm.population == title],
        )
        for title in dict.fromkeys(arm.population for arm in manifest.arms)
    ]


def _compare(outcome: ArmResults, baseline: ArmResults, manifest: Manifest) -> Comparison:
    verdicts, axis = count_verdicts(manifest), None if outcome.arm.reference else manifest.compare
    differences = {
        name: paired_difference(
            scores(outcome.results, name), scores(baseline.results, name), verdicts
        )
        for name in MEASURES
    }
    against = label(baseline.arm.place, [axis]) if axis else baseline.arm.label
    return Comparison(outcome, baseline, against, differences)
