"""From rewards and a critic's values to advantages."""

import numpy as np

from fedrac.core.recurrence import accumulate
from fedrac.rollouts.trajectory import Trajectory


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
