"""A study's results, arranged by population and compared in pairs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedrac.report.pages import coverage
from fedrac.study import caveats
from fedrac.study.arms import label
from fedrac.study.caveats import paired_evaluations, unfair_advantages
from fedrac.study.folder import Arm, Manifest
from fedrac.study.results import Result, scores
from fedrac.study.statistics import Interval, Judgement, judge, mean_interval, paired_difference

# The sides that each conclusion speaks well of.
FAVOURED = {
    "better": ["arm"],
    "worse": ["baseline"],
    "equivalent": ["arm", "baseline"],
    "inconclusive": [],
}
NO_VERDICT = Judgement("not distinguishable", "inconclusive", None)


@dataclass(frozen=True, eq=False)
class ArmResults:
    """An arm, with a result for each seed."""

    arm: Arm
    results: list[Result]

    @property
    def done(self) -> list[Result]:
        return [result for result in self.results if result.status == "done"]

    @property
    def coverage(self) -> str:
        """Return text such as "of 3 to 4 in 4 clients", or "" if all were always scored."""
        scored = [point["clients_scored"] for run in self.done for point in run.evaluations]
        return coverage(scored, self.arm.settings["population.clients"])

    @property
    def name(self) -> str:
        return f"{self.arm.label} ({self.coverage})" if self.coverage else self.arm.label

    def interval(self, measure: str) -> Interval:
        return mean_interval(scores(self.results, measure))

    def spent(self, what: str) -> float:
        """Return the mean "steps" or "bytes" of a finished run."""
        return float(np.mean([run.spent[what] for run in self.done])) if self.done else np.nan

    def curves(self) -> np.ndarray:
        """Return [finished run, evaluation, column], at the rounds that all evaluated."""
        curves = [result.curve for result in self.done]
        rounds = functools.reduce(np.intersect1d, (curve[:, 0] for curve in curves))
        return np.array([curve[np.isin(curve[:, 0], rounds)] for curve in curves])


@dataclass(frozen=True)
class Comparison:
    """An arm against its baseline."""

    outcome: ArmResults
    baseline: ArmResults
    against: str  # the baseline's label, less what the arm's own says already
    differences: dict[str, Interval]  # by measure
    judgements: dict[str, Judgement]  # for the measures that get a verdict
    caveat: str
    flattered: dict[str, list[str]]  # by measure: "arm", "baseline", both or neither

    @property
    def coverage(self) -> str:
        sides = (self.outcome, self.baseline)
        return "; ".join(f"{side.arm.label}: {side.coverage}" for side in sides if side.coverage)


@dataclass(frozen=True)
class Panel:
    """All that belongs to one population. Nothing is compared across panels."""

    title: str
    outcomes: list[ArmResults]
    comparisons: list[Comparison]


def count_verdicts(manifest: Manifest) -> int:
    """Return how many verdicts are corrected for, whether or not their runs have finished."""
    return len(manifest.pairs) * len(manifest.reporting.judged)


def find(manifest: Manifest, results: Sequence[list[Result]]) -> list[Panel]:
    """Return each population's results and comparisons."""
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
    reporting = manifest.reporting
    verdicts = count_verdicts(manifest)
    differences = {
        measure: paired_difference(
            scores(outcome.results, measure),
            scores(baseline.results, measure),
            verdicts if measure in reporting.judged else 1,
        )
        for measure in reporting.compared
    }
    judgements = {}
    flattered = {}
    notes = [*caveats.unlike_scoring(outcome.arm, baseline.arm, reporting.judged)]
    for measure in reporting.judged:
        advantages = _unfair_advantages(outcome, baseline, measure)
        flattered[measure] = list(advantages)
        notes += [note for own in advantages.values() for note in own]
        found = judge(differences[measure], verdicts, reporting.margin, measure == "failing")
        is_unearned = not advantages.keys().isdisjoint(FAVOURED[found.conclusion])
        judgements[measure] = NO_VERDICT if is_unearned else found
    notes += caveats.unlike_endings(outcome.results, baseline.results)
    notes += caveats.missing_measures(outcome.results + baseline.results, reporting.judged)
    notes += caveats.only_ties({measure: differences[measure] for measure in reporting.judged})
    axis = None if outcome.arm.reference else manifest.compare
    against = label(baseline.arm.place, [axis]) if axis else baseline.arm.label
    caveat = "; ".join(dict.fromkeys(notes))
    return Comparison(outcome, baseline, against, differences, judgements, caveat, flattered)


def _unfair_advantages(
    outcome: ArmResults, baseline: ArmResults, measure: str
) -> dict[str, list[str]]:
    """Return the sides, "arm" and "baseline", that `measure` may flatter, with the reasons."""
    mine, theirs = paired_evaluations(outcome.results, baseline.results, measure)
    any_cut = any(evaluation["cut"] for evaluation in mine + theirs)
    if caveats.are_incomparable(outcome.arm, baseline.arm, measure, any_cut):
        return {"arm": [], "baseline": []}  # `unlike_scoring` gives the reason
    found = {}
    for side, own, other in (("arm", outcome, baseline), ("baseline", baseline, outcome)):
        if reasons := list(unfair_advantages(own.results, other.results, measure)):
            found[side] = [f"the {side} cannot win, as it {reason}" for reason in reasons]
    return found
