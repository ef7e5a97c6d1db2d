"""Standardise observations for a network, which computes in float32."""

from typing import Any, NamedTuple, Self

import numpy as np

LARGEST_FLOAT32_OFFSET = 2**15  # in deviations, where float32's steps are up to 0.4% of one


class Normaliser(NamedTuple):
    mean: np.ndarray  # observations are centred in its dtype
    scale: np.ndarray
    limit: np.ndarray

    @classmethod
    def of(cls, mean: np.ndarray, scale: np.ndarray, limit: float) -> Self:
        precision = np.float64 if too_fine_for_float32(mean, scale) else np.float32
        return cls(mean.astype(precision), scale.astype(np.float32), np.array(limit, np.float32))

    def __call__(self, observations: Any) -> np.ndarray:
        centred = np.subtract(observations, self.mean, dtype=self.mean.dtype)
        centred = centred.astype(np.float32, copy=False)
        centred /= self.scale
        return centred.clip(-self.limit, self.limit, out=centred)


def too_fine_for_float32(mean: np.ndarray, deviation: np.ndarray) -> bool:
    """Whether any reading varies so little, for its size, that float32 would blur it."""
    return bool((abs(mean) > LARGEST_FLOAT32_OFFSET * deviation).any())
