"""Running means and variances, which clients can pool without sharing samples."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedrac.core.arrays import Arrays, prefixed, under

NUMBERS_AT_ONCE = 2**22  # each takes 16 bytes while its moments are worked out
ROUNDING = 1e-13  # of a mean: a deviation below this share of it is only float64's rounding
SMALLEST_VARIANCE = 1e-70  # whose root a float32 still holds
WIDEST = 10  # a spread this many times another is in other units, or broken


def varies(variance: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return where a variance is more than rounding. The answer is the same in any unit."""
    return variance > np.maximum((ROUNDING * mean) ** 2, SMALLEST_VARIANCE)


@dataclass(frozen=True)
class Moments:
    """The count, the mean and the variance of some samples. Adding two pools their samples."""

    count: float
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(cls, samples: np.ndarray) -> Self:
        """Return the moments of `samples`, which has a row for each sample."""
        if samples.size > NUMBERS_AT_ONCE and samples[0].size > 1:  # as with images
            halves = [cls.of(half) for half in np.array_split(samples, 2, axis=1)]
            means, variances = zip(*((half.mean, half.variance) for half in halves), strict=True)
            return cls(len(samples), np.concatenate(means), np.concatenate(variances))
        columns = np.array(samples.T, np.float64, order="C")  # NumPy sums along rows far faster
        return cls(len(samples), np.asarray(columns.mean(-1)), np.asarray(columns.var(-1)))

    @classmethod
    def empty(cls, *shape: int) -> Self:
        return cls(0, np.zeros(shape), np.ones(shape))

    def __add__(self, other: "Moments") -> "Moments":
        """Return the moments of both sets of samples together."""
        count = self.count + other.count
        share = other.count / count
        gap = other.mean - self.mean
        within = (1 - share) * self.variance + share * other.variance
        return Moments(count, self.mean + share * gap, within + share * (1 - share) * gap**2)

    @property
    def has_scale(self) -> np.ndarray:
        return varies(self.variance, self.mean) & (self.count > 0)

    @property
    def scale(self) -> np.ndarray:
        """Return the standard deviation, or 1 for what has never varied."""
        return np.where(varies(self.variance, self.mean), np.sqrt(self.variance), 1.0)

    def to_arrays(self) -> Arrays:
        return {name: np.asarray(value, np.float64) for name, value in vars(self).items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        return cls(float(arrays["count"]), arrays["mean"], arrays["variance"])


@dataclass(frozen=True)
class Statistics:
    """What scales a client's data: the moments of observations and of discounted returns."""

    observations: Moments
    returns: Moments

    @classmethod
    def empty(cls, observation_size: int) -> Self:
        return cls(Moments.empty(observation_size), Moments.empty())

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(self.observations + other.observations, self.returns + other.returns)

    @property
    def parts(self) -> list[np.ndarray]:
        both = self.observations, self.returns
        return [array for moments in both for array in (moments.mean, moments.variance)]

    @property
    def nbytes(self) -> int:
        """Return the size as stored or sent: in float64, with the two counts."""
        return 8 * (2 + sum(array.size for array in self.parts))

    def to_arrays(self) -> Arrays:
        observations = prefixed("observations", self.observations.to_arrays())
        return observations | prefixed("returns", self.returns.to_arrays())

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        return cls(*(Moments.from_arrays(under(k, arrays)) for k in ("observations", "returns")))
