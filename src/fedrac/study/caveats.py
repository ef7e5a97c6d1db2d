"""What a reader must know of a pair of arms, and when it can have no verdict."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fedrac.study.flattery import Endings, paired_evaluations
from fedrac.study.folder import Arm
from fedrac.study.results import Result, scores
from fedrac.study.statistics import ALPHA, Interval

# Each may change the returns of one and the same policy, on one and the same population.
SCORING = ("population.holdout", "population.seed", "population.wrappers", "evaluation.max_steps")


def unlike_scoring(arm: Arm, baseline: Arm, judged: Sequence[str]) -> Iterator[str]:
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
    for measure, (_, low, high, seeds) in differences.items():
        if low == high == 0:
            unseen = 1 - ALPHA ** (1 / seeds)
            yield f"'{measure}' ties on every seed, but may differ on up to {unseen:.0%} of others"
