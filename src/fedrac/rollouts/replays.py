"""Notice episodes that ignore their seed, in rollouts that are collected anyway.

This is all that a real site gets, as its machine must take no step for a probe.
"""

import math
from collections import defaultdict
from itertools import pairwise

import numpy as np

from fedrac.rollouts.steps import Steps

SEED_CURE = (
    "In reset, call super().reset(seed=seed), and draw all that sets an episode apart, "
    "such as its day, from self.np_random."
)
REPLAYS = f"Its episodes ignore the seed and follow from those before them. {SEED_CURE}"
COMPARED_STARTS = 16
ENOUGH_COINCIDENCES = 20  # with two equally likely starts, chance gives this one time in a million


class Replays:
    """A client replays if its episodes start in several ways, but always in the same sequence."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[int, list[int]]] = {}
        self._coincidences: defaultdict[int, float] = defaultdict(float)

    def add(self, client: int, seed: int, steps: Steps) -> None:
        """`steps` come from a new environment, which was reset with `seed`."""
        ends = np.flatnonzero(steps.terminated | steps.truncated)[:-1][: COMPARED_STARTS - 1]
        starts = [hash(steps.observations[step].tobytes()) for step in (0, *(ends + 1))]
        last_seed, before = self._last.get(client, (seed, []))
        self._last[client] = seed, starts
        if seed != last_seed:
            shared = starts[: len(before)]
            changes = sum(one != other for one, other in pairwise(shared))
            self._coincidences[client] += changes if shared == before[: len(shared)] else -math.inf

    def is_replaying(self, client: int) -> bool:
        return self._coincidences[client] >= ENOUGH_COINCIDENCES
