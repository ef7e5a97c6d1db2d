"""An environment's raw observations as flat arrays, with all the precision that they need."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from fedrac.core.moments import varies
from fedrac.core.spaces.observations import Description, flat_size, flatten
from fedrac.models.normaliser import too_fine_for_float32

SAMPLED_ROWS = 64


def flattener(space: gym.Space, description: Description) -> Callable[[Any], np.ndarray]:
    """A quick `flatten` for one observation. It gives a copy, in the readings' own dtype."""
    match space:
        case spaces.Box() | spaces.MultiBinary():
            size = math.prod(space.shape)
            return lambda observation: np.array(observation).reshape(size)
        case spaces.Dict():
            joined = _joiner(list(space.spaces.values()), description)
            return lambda observation: joined([observation[key] for key in space.spaces])
        case spaces.Tuple():
            return _joiner(list(space.spaces), description)
        case spaces.Discrete():
            return partial(_one_hot, int(space.n), int(space.start))
    size = flat_size(description)
    return lambda observation: flatten(description, observation, np.float64).reshape(size)


def _one_hot(choices: int, start: int, observation: Any) -> np.ndarray:
    flat = np.zeros(choices, np.float32)
    flat[range(start, start + choices).index(np.asarray(observation).item())] = 1
    return flat


def _joiner(parts: list[gym.Space], description: Description) -> Callable[[Any], np.ndarray]:
    each = list(map(flattener, parts, description["parts"]))
    return lambda values: np.concatenate(
        [flat(value) for flat, value in zip(each, values, strict=True)] or [np.zeros(0, np.float32)]
    )


def needs_float64(rows: Sequence[np.ndarray] | np.ndarray) -> bool:
    """Whether float32 would blur a rollout's readings, as it does a clock's."""
    sample = np.array(rows[:: math.ceil(len(rows) / SAMPLED_ROWS)])
    if np.can_cast(sample.dtype, np.float32):
        return False
    sample = sample.astype(np.float64)
    centre, spread = np.median(sample, 0), sample.std(0)
    usual_spread = np.median(abs(sample - centre), 0)  # which no wild reading can inflate
    spread = np.where(usual_spread > 0, usual_spread, spread)
    return too_fine_for_float32(centre, np.where(varies(spread**2, centre), spread, np.inf))
