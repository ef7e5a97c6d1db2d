"""What a reader must know before trusting the verdict on a pair of arms."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fedrac.study.folder import Arm
from fedrac.study.results import Result, scores
from fedrac.study.statistics import ALPHA, Interval

# Each may change the returns of one and the same policy, on one and the same population.
SCORING = ("population.holdout", "population.seed", "population.wrappers", "evaluation.max_steps")


def unlike_scoring(arm: Arm, baseline: Arm, judged: Sequence[str]) -> Iterator[str]:
    keys = [*SCORING, "evaluation.every"] if "area" in judged else SCORING
    if unlike := [key for key in keys if arm.settings.get(key) != baseline.settings.get(key)]:
        yield f"the arms differ in {' and '.join(unlike)}, which may itself change the score"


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
