"""What flatters an arm's score, what a reader must know of a pair, and when it has no verdict."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from fedrac.study.folder import Arm
from fedrac.study.results import Entry, Result, scores
from fedrac.study.statistics import ALPHA, Interval

TOLERANCE = 0.01  # of a return per step, within which two count as equal


# Each may change the returns of one and the same policy, on one and the same population.
SCORING = ("population.holdout", "population.seed", "population.wrappers", "evaluation.max_steps")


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
