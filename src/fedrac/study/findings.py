"""A study's results, arranged by population and compared in pairs, with what may flatter them."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from fedrac.report.pages import coverage
from fedrac.study.arms import label
from fedrac.study.folder import Arm, Manifest
from fedrac.study.results import TIME, Entry, Result, scores
from fedrac.study.statistics import (
    ALPHA,
    Interval,
    Judgement,
    judge,
    mean_interval,
    paired_difference,
)

TOLERANCE = 0.01  # of a return per step, within which two count as equal


# Each may change the returns of one and the same policy, on one and the same population.
SCORING = ("population.holdout", "population.seed", "population.wrappers", "evaluation.max_steps")

# The sides that each conclusion speaks well of.
FAVOURED = {
    "better": ["arm"],
    "worse": ["baseline"],
    "equivalent": ["arm", "baseline"],
    "inconclusive": [],
}
NO_VERDICT = Judgement("not distinguishable", "inconclusive", None)


class Endings(NamedTuple):
    """Means over some evaluations."""

    score: float
    length: float
    early: float  # the share of episodes that ended by their own rules
    cut: float  # the share that evaluation.max_steps cut off

    @classmethod
    def of(cls, evaluations: Sequence[Entry]) -> "Endings":
        names = ("return", "episode_length", "early_terminations", "cut")
        return cls(*(fmean(entry.get(name) or 0 for entry in evaluations) for name in names))

    @property
    def per_step(self) -> float:
        return self.score / (self.length or 1)

    def ends_sooner_than(self, other: "Endings") -> bool:
        """Return whether it may owe some of its score to ending where steps cost something."""
        is_sooner = self.early > other.early and self.length < other.length
        return is_sooner and other.score < 0 and self.score > other.score

    def escapes_costs_of(self, other: "Endings") -> bool:
        """Return whether it scores more than `other` only by ending sooner.

        A policy that reaches a goal sooner earns as much for each step. One that trips its plant
        earns less.
        """
        is_worse_per_step = self.per_step < other.per_step - TOLERANCE * abs(other.per_step)
        return self.ends_sooner_than(other) and is_worse_per_step

    def gains_by_cuts_over(self, other: "Endings") -> bool:
        """Return whether the cuts spare it more costs, or deny `other` more rewards."""
        spares_costs = self.cut > other.cut and self.score < 0
        denies_rewards = other.cut > self.cut and other.score > 0
        return spares_costs or denies_rewards


def paired_evaluations(
    own: Sequence[Result], other: Sequence[Result], measure: str
) -> tuple[list[Entry], list[Entry]]:
    """Return each side's evaluations that `measure` comes from, on the seeds that both finished."""
    pairs = []
    for one, another in zip(own, other, strict=True):
        if not one.status == another.status == "done":
            continue
        pairs.append((one.evaluations[-1], another.evaluations[-1]))
        if measure == "area":
            pairs += zip(one.evaluations[:-1], another.evaluations[:-1], strict=False)
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def unfair_advantages(
    own: Sequence[Result], other: Sequence[Result], measure: str
) -> Iterator[str]:
    """Yield what flatters the results `own` against `other`. Each has a result for every seed."""
    seeds = zip(own, other, strict=True)
    if failed := sum((one.status, another.status) == ("failed", "done") for one, another in seeds):
        yield f"failed on {failed} of the seeds that the other finished"
    mine, theirs = paired_evaluations(own, other, measure)
    if not mine:
        return
    if any(
        one["left_out"] - another["left_out"] for one, another in zip(mine, theirs, strict=True)
    ):
        yield "has no score for clients that the other was scored on"
    endings = Endings.of(mine)
    rival = Endings.of(theirs)
    if endings.escapes_costs_of(rival):
        yield (
            f"escapes costs by ending {endings.early:.0%} of its episodes early, "
            f"against {rival.early:.0%}"
        )
    if endings.gains_by_cuts_over(rival):
        yield (
            f"gains by evaluation.max_steps, which cut off {endings.cut:.0%} of its episodes "
            f"and {rival.cut:.0%} of the other's"
        )


def unlike_scoring(arm: Arm, baseline: Arm, judged: Sequence[str]) -> Iterator[str]:
    """Yield a caveat if the arms differ in a setting that changes one policy's score."""
    keys = [*SCORING, "evaluation.every"] if "area" in judged else SCORING
    if unlike := [key for key in keys if _differ(arm, baseline, key)]:
        yield f"the arms differ in {' and '.join(unlike)}, which may itself change the score"


def are_incomparable(arm: Arm, baseline: Arm, measure: str, any_cut: bool) -> bool:
    """Return whether the arms' `measure` is over other clients, rounds or lengths of time."""
    keys = ["population.holdout"]
    if arm.settings.get("population.holdout"):
        keys.append("population.seed")  # which chooses the held-out clients
    if measure == "area":
        keys.append("evaluation.every")
    if any_cut:
        keys.append("evaluation.max_steps")
    return any(_differ(arm, baseline, key) for key in keys)


def _differ(arm: Arm, baseline: Arm, key: str) -> bool:
    return bool(arm.settings.get(key) != baseline.settings.get(key))


def unlike_endings(own: Sequence[Result], baseline: Sequence[Result]) -> Iterator[str]:
    """Say so if the last evaluations' episodes were cut off, or ended early to one side's gain."""
    mine, theirs = paired_evaluations(own, baseline, "final")
    if not mine:
        return
    endings = Endings.of(mine)
    rival = Endings.of(theirs)
    if endings.ends_sooner_than(rival) or rival.ends_sooner_than(endings):
        yield f"{endings.early:.0%} of episodes end early, and {rival.early:.0%} of the baseline's"
    if endings.cut or rival.cut:
        yield "the returns count only the first evaluation.max_steps steps of some episodes"


def missing_measures(results: Sequence[Result], measures: Sequence[str]) -> Iterator[str]:
    """Secure aggregation hides the clients' returns, and a later round writes over them."""
    done = [result for result in results if result.status == "done"]
    for measure in measures:
        if missing := np.isnan(scores(done, measure)).sum():
            yield f"{missing} of {len(done)} finished runs have no '{measure}'"


def only_ties(differences: Mapping[str, Interval]) -> Iterator[str]:
    """Yield a caveat for each measure that ties on every seed."""
    for measure, (_, low, high, seeds) in differences.items():
        if low == high == 0:
            unseen = 1 - ALPHA ** (1 / seeds)
            yield f"'{measure}' ties on every seed, but may differ on up to {unseen:.0%} of others"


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

    @property
    def has_speeds(self) -> bool:
        return any(TIME in run.spent for run in self.done)

    def interval(self, measure: str) -> Interval:
        return mean_interval(scores(self.results, measure))

    def spent(self, what: str) -> float:
        """Return the mean "steps", "bytes" or "simulated_time" of a finished run, or NaN."""
        amounts = [run.spent.get(what, np.nan) for run in self.done]
        return float(np.mean(amounts)) if amounts else np.nan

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
    notes = [*unlike_scoring(outcome.arm, baseline.arm, reporting.judged)]
    for measure in reporting.judged:
        advantages = _unfair_advantages(outcome, baseline, measure)
        flattered[measure] = list(advantages)
        notes += [note for own in advantages.values() for note in own]
        found = judge(differences[measure], verdicts, reporting.margin, measure == "failing")
        is_unearned = not advantages.keys().isdisjoint(FAVOURED[found.conclusion])
        judgements[measure] = NO_VERDICT if is_unearned else found
    notes += unlike_endings(outcome.results, baseline.results)
    notes += missing_measures(outcome.results + baseline.results, reporting.judged)
    notes += only_ties({measure: differences[measure] for measure in reporting.judged})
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
    if are_incomparable(outcome.arm, baseline.arm, measure, any_cut):
        return {"arm": [], "baseline": []}  # `unlike_scoring` gives the reason
    found = {}
    for side, own, other in (("arm", outcome, baseline), ("baseline", baseline, outcome)):
        if reasons := list(unfair_advantages(own.results, other.results, measure)):
            found[side] = [f"the {side} cannot win, as it {reason}" for reason in reasons]
    return found
