"""Student's t intervals over seeds. NaN marks a seed that has no result."""

import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

ALPHA = 0.05
ROUNDING = 1e-12

Verdict = Literal["better", "worse", "not distinguishable"]


class Interval(NamedTuple):
    """`low` and `high` are infinite where the seeds cannot bound the mean."""

    mean: float
    low: float
    high: float
    seeds: int

    @property
    def bounded(self) -> bool:
        return math.isfinite(self.low)


def mean_interval(values: ArrayLike, alpha: float = ALPHA) -> Interval:
    """mean ± t(1 − α/2, n − 1) · s / √n"""
    sample = _present(values)
    mean = float(sample.mean()) if sample.size else math.nan
    if sample.size < 2:
        return Interval(mean, -math.inf, math.inf, sample.size)
    error = sample.std(ddof=1) / math.sqrt(sample.size)
    half = float(stdtrit(sample.size - 1, 1 - alpha / 2) * error)
    return Interval(mean, mean - half, mean + half, sample.size)


def paired_difference(arm: ArrayLike, baseline: ArrayLike, comparisons: int = 1) -> Interval:
    """arm − baseline, on the seeds that both have.

    By Bonferroni's bound, `comparisons` such intervals all hold together 95% of the time.
    """
    differences, alpha = _present(np.subtract(arm, baseline, dtype=float)), ALPHA / comparisons
    interval = mean_interval(differences, alpha)
    # Coarse returns can differ by one amount on every seed by luck, and t would then claim
    # certainty. The sign test says whether that much luck is credible.
    constant = interval.bounded and np.ptp(differences) < ROUNDING * abs(interval.mean)
    if constant and 2.0 ** (1 - interval.seeds) > alpha:
        return interval._replace(low=-math.inf, high=math.inf)
    return interval


def verdict(difference: Interval) -> Verdict:
    if difference.low > 0:
        return "better"
    return "worse" if difference.high < 0 else "not distinguishable"


def _present(values: ArrayLike) -> np.ndarray:
    sample = np.asarray(values, float)
    return sample[~np.isnan(sample)]
