"""Turn a network's outputs into actions.

Sampling is the same for both kinds of action: add noise to the outputs, then decode them. The
noise is Gaussian for a Box, and Gumbel for choices, where the largest score is a softmax sample.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from fedrac.core.recurrence import accumulate
from fedrac.core.spaces.observations import Description

# Bounds this far from their centre stand for "unbounded", unless a space says that they are "real".
WIDEST_RANGE = 1e9
WIDEST_REAL_RANGE = 1e18  # past any physical unit, and short of the largest int64


class BoxActions:
    """Outputs of −1 and 1 are a bounded dimension's ends; an unbounded one is not rescaled."""

    choices: tuple[int, ...] = ()

    def __init__(self, space: Description) -> None:
        self.shape = tuple(space["shape"])
        self.dtype = np.dtype(space["dtype"])
        self.whole = self.dtype.kind != "f"
        exact: Any = np.float32 if self.dtype == np.float32 else np.float64
        self.low = np.array([-np.inf if x is None else x for x in space["low"]], exact)
        self.high = np.array([np.inf if x is None else x for x in space["high"]], exact)
        self.outputs = len(self.low)
        half = self.high / 2 - self.low / 2
        self.bounded = bounded = half < (WIDEST_REAL_RANGE if space.get("real") else WIDEST_RANGE)
        self.scale = np.where(bounded, half, 1).astype(exact)
        nearest_to_zero = np.clip(0, self.low, self.high)
        self.centre = (
            np.where(bounded, self.low, nearest_to_zero) + np.where(bounded, half, 0)
        ).astype(exact)
        self._rescales = bool((self.scale != 1).any() or self.centre.any())
        self._ready = self.dtype == exact and self.shape == (self.outputs,)

    def noise(self, rng: np.random.Generator, steps: int, correlation: float) -> np.ndarray:
        """Standard normal at every step: εₜ = ρ·εₜ₋₁ + √(1 − ρ²)·ξₜ."""
        noise = rng.standard_normal((steps, self.outputs))
        if correlation:
            noise[1:] *= np.sqrt(1 - correlation**2)
            noise = accumulate(noise, correlation)
        return noise.astype(np.float32)

    def draws(self, scores: np.ndarray) -> np.ndarray:
        """Return what the policy's distribution drew: the action before rescaling and clipping."""
        return scores

    def decode(self, scores: np.ndarray) -> np.ndarray:
        """Return the environment's action for the network's outputs, within its bounds."""
        if self._rescales:
            scores = scores * self.scale + self.centre
        action = np.minimum(np.maximum(scores, self.low), self.high)
        if self._ready:
            return action
        if self.whole:
            action = np.rint(action)
        return action.astype(self.dtype).reshape(scores.shape[:-1] + self.shape)

    def encode(self, action: Any) -> np.ndarray:
        """Return the network's outputs that give `action`."""
        return (np.ravel(action) - self.centre) / np.where(self.scale > 0, self.scale, 1)


class ChoiceActions:
    """Discrete, MultiDiscrete and MultiBinary: independent choices, with one score an option."""

    def __init__(self, space: Description) -> None:
        self.shape = tuple(space["shape"])
        self.dtype = np.dtype(space["dtype"])
        self.choices: tuple[int, ...] = tuple(space["sizes"])
        self.starts = np.array(space["starts"], np.int64)
        self.outputs = sum(self.choices)

    def noise(self, rng: np.random.Generator, steps: int, correlation: float) -> np.ndarray:
        return rng.gumbel(size=(steps, self.outputs)).astype(np.float32)

    def draws(self, scores: np.ndarray) -> np.ndarray:
        """Return the winning option of each choice, counted from 0."""
        return scores[..., option_grid(self.choices)[0]].argmax(-1)

    def decode(self, scores: np.ndarray) -> np.ndarray:
        """Return the environment's action for the network's outputs."""
        action = (self.draws(scores) + self.starts).astype(self.dtype)
        return action.reshape(scores.shape[:-1] + self.shape)[()]

    def encode(self, action: Any) -> np.ndarray:
        """Return the options of `action`, counted from 0."""
        return np.ravel(action) - self.starts


@lru_cache
def option_grid(choices: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return each option's place among the outputs, one choice a row, and which cells are real.

    Short rows are padded with their first option, which an argmax then never prefers.
    """
    sizes = np.array(choices)[:, None]
    options = np.arange(sizes.max())
    real = options < sizes
    return sizes.cumsum(0) - sizes + options * real, real


def softmax(scores: np.ndarray) -> np.ndarray:
    """Return one choice's probabilities in float64. Importing SciPy's would slow each start."""
    weights = np.exp(scores.astype(np.float64) - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
