"""What environments hand to learners. None of it ever leaves the client."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fedrac.mdp import MDP


class Steps(NamedTuple):
    """Consecutive steps. They hold no critic's values: the order decides whose."""

    observations: np.ndarray  # [steps, size]
    draws: np.ndarray  # [steps, dimensions or choices]: the policy's samples, not yet clipped
    rewards: np.ndarray
    next_observations: np.ndarray  # the true ones, also where an episode ended
    terminated: np.ndarray
    truncated: np.ndarray  # by a time limit, or by the rollout's end

    @classmethod
    def joined(cls, stretches: Iterable["Steps"]) -> "Steps":
        return cls(*map(np.concatenate, zip(*stretches, strict=True)))


class Episode(NamedTuple):
    total: float  # the raw, undiscounted return
    tally: dict[str, float]  # the environment's own counts, from its last info["tally"]


class Rollout(NamedTuple):
    steps: Steps
    episodes: list[Episode]  # only those that ended within the steps
    mdp: MDP | None = None  # a tabular problem's own dynamics
