"""From rewards and a critic's values to advantages.

With twins, each step's error loses what it shares with its twin's, which no action has caused. How
much they share is measured in each rollout. On a machine that no seed can reset, it is nothing.
"""

import numpy as np

from fedrac.core.recurrence import accumulate
from fedrac.rollouts.trajectory import Trajectory

MOST_SHARED = 1 - 1e-6  # identical twins must still teach the critic its level


def generalised_advantages(
    steps: Trajectory, values: np.ndarray, next_values: np.ndarray, gamma: float, gae_lambda: float
) -> np.ndarray:
    """Aₜ = δₜ + γλ·Aₜ₊₁, with δₜ = rₜ + γ·V(s′) − V(s). Add `values` to get λ-returns.

    Only termination makes V(s′) zero, but both kinds of end stop the flow from later steps.
    """
    errors = steps.rewards + gamma * np.where(steps.terminated, 0, next_values) - values
    carry = gamma * gae_lambda * ~(steps.terminated | steps.truncated)
    return accumulate(errors[::-1], carry[::-1])[::-1]


def discounted_returns(steps: Trajectory, gamma: float) -> np.ndarray:
    """Return each episode's running discounted sum of rewards. Its spread scales the rewards."""
    return accumulate(steps.rewards, gamma * ~np.roll(steps.terminated | steps.truncated, 1))


def standardised(advantages: np.ndarray) -> np.ndarray:
    return (advantages - advantages.mean()) / (advantages.std() + 1e-8)


def explained_variance(values: np.ndarray, targets: np.ndarray) -> float:
    """Return 1 for a perfect critic, and 0 for one that is no better than a constant."""
    return float(1 - np.var(targets - values) / (np.var(targets) + 1e-8))


def correlation(one: np.ndarray, other: np.ndarray) -> float:
    """Pearson's. Two that do not vary count as alike, and one that does not as unrelated."""
    spreads = one.std(), other.std()
    if not all(spreads):
        return float(not any(spreads))
    return float(np.mean((one - one.mean()) / spreads[0] * (other - other.mean()) / spreads[1]))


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
