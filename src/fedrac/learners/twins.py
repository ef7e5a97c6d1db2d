"""Take out of each step's error what it shares with its twin's, which no action has caused.

How much they share is measured in each rollout. Where it is nothing, as on a machine that no seed
can reset, these change nothing.
"""

import numpy as np

from fedrac.learners.advantages import correlation

MOST_SHARED = 1 - 1e-6  # identical twins must still teach the critic its level


def less_luck(advantages: np.ndarray, twins: np.ndarray | None) -> np.ndarray:
    """Aₜ − ρ·A′ₜ, for the twins' correlation ρ. A′ does not depend on the action, so no bias."""
    if twins is None:
        return advantages
    return advantages - _shared(advantages, twins) * advantages[twins]


def twin_weight(errors: np.ndarray, twins: np.ndarray) -> float:
    """Return the w for which e − w·e′ is uncorrelated between twins, by least squares.

    A critic that minimises its square learns what a state's difference from its twin is worth,
    even where that is a thousandth of what the weather is worth.
    """
    shared = _shared(errors, twins)
    return shared / (1 + (1 - shared**2) ** 0.5)


def _shared(errors: np.ndarray, twins: np.ndarray) -> float:
    return min(max(correlation(errors, errors[twins]), 0.0), MOST_SHARED)
