"""Student's t intervals over seeds. NaN marks a seed that has no result."""

import bisect
import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import nctdtr, stdtrit

ALPHA = 0.05
POWER = 0.8
ROUNDING = 1e-12
MOST_SEEDS = 100_000

Verdict = Literal["better", "worse", "not distinguishable"]
Conclusion = Literal["better", "worse", "equivalent", "inconclusive"]


class Interval(NamedTuple):
    """A mean over seeds. `low` and `high` are infinite where the seeds cannot bound it."""

    mean: float
    low: float
    high: float
    seeds: int

    @property
    def bounded(self) -> bool:
        return math.isfinite(self.low)


class Judgement(NamedTuple):
    """What a difference's interval shows."""

    verdict: Verdict
    conclusion: Conclusion  # the verdict, with "not distinguishable" told apart
    seeds_needed: int | None  # in all, if it is inconclusive


def mean_interval(values: ArrayLike, alpha: float = ALPHA) -> Interval:
    """Return the mean ± t(1 − α/2, n − 1) · s / √n."""
    sample = _present(values)
    mean = float(sample.mean()) if sample.size else math.nan
    if sample.size < 2:
        return Interval(mean, -math.inf, math.inf, sample.size)
    error = sample.std(ddof=1) / math.sqrt(sample.size)
    half = float(stdtrit(sample.size - 1, 1 - alpha / 2) * error)
    return Interval(mean, mean - half, mean + half, sample.size)


def paired_difference(arm: ArrayLike, baseline: ArrayLike, comparisons: int = 1) -> Interval:
    """Return the interval of arm − baseline, on the seeds that both have.

    By Bonferroni's bound, `comparisons` such intervals all hold together 95% of the time.
    """
    differences = _present(np.subtract(arm, baseline, dtype=float))
    alpha = ALPHA / comparisons
    interval = mean_interval(differences, alpha)
    constant = interval.bounded and np.ptp(differences) < ROUNDING * abs(interval.mean)
    if constant and _may_be_luck(interval.seeds, alpha):
        return interval._replace(low=-math.inf, high=math.inf)
    return interval


def verdict(difference: Interval) -> Verdict:
    """Return whether an interval lies above 0, below it, or holds it."""
    if difference.low > 0:
        return "better"
    return "worse" if difference.high < 0 else "not distinguishable"


def judge(
    difference: Interval,
    comparisons: int = 1,
    margin: float | None = None,
    lower_is_better: bool = False,
) -> Judgement:
    """Read every conclusion off the one interval, so that all are right whenever it holds."""
    mean, low, high, seeds = difference
    found = verdict(Interval(-mean, -high, -low, seeds) if lower_is_better else difference)
    if found != "not distinguishable":
        return Judgement(found, found, None)
    alpha = ALPHA / comparisons
    if margin and -margin < low <= high < margin and (low < high or not _may_be_luck(seeds, alpha)):
        return Judgement(found, "equivalent", None)
    return Judgement(found, "inconclusive", _seeds_needed(difference, alpha, margin))


def seeds_for_power(gap: float, deviation: float, alpha: float, margin: float | None) -> int | None:
    """Return the fewest seeds that conclude with the chance POWER, if `gap` is the truth."""

    def suffice(seeds: int) -> bool:
        def chance_to_span(distance: float) -> float:
            """That the interval reaches a point at this distance from the truth."""
            shift = distance * math.sqrt(seeds) / deviation
            t = stdtrit(seeds - 1, 1 - alpha / 2)
            return float(np.nan_to_num(nctdtr(seeds - 1, shift, t), nan=shift < t))  # far in a tail

        misses = [chance_to_span(abs(gap))]
        if margin and abs(gap) < margin:
            misses.append(chance_to_span(margin - gap) + chance_to_span(margin + gap))
        return min(misses) <= 1 - POWER

    seeds = bisect.bisect_left(range(MOST_SEEDS + 1), True, lo=2, key=suffice)
    return seeds if seeds <= MOST_SEEDS else None


def _seeds_needed(difference: Interval, alpha: float, margin: float | None) -> int | None:
    """Were the mean and the spread that were measured the true ones."""
    mean, low, high, seeds = difference
    if not (difference.bounded and low < high):
        return None
    deviation = (high - mean) * math.sqrt(seeds) / stdtrit(seeds - 1, 1 - alpha / 2)
    return seeds_for_power(mean, deviation, alpha, margin)


def _may_be_luck(seeds: int, alpha: float) -> bool:
    """Coarse returns can differ by one amount on every seed by luck, and t would then claim
    certainty. The sign test says whether that much luck is credible."""
    return 2.0 ** (1 - seeds) > alpha


def _present(values: ArrayLike) -> np.ndarray:
    sample = np.asarray(values, float)
    return sample[~np.isnan(sample)]
