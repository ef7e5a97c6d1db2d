"""One client's share of the quantities in the paper's bounds.

Values are [states, actions], or one column where the critic gives no choice of action.
`occupancy` has the same shape and sums to 1: how much each entry counts.
"""

from collections.abc import Sequence

import numpy as np

from fedrac.mdp import MDP


def heterogeneity(own: np.ndarray, everyones: Sequence[np.ndarray], occupancy: np.ndarray) -> float:
    """Return κ of Definition 4.5: how far this client's critic is from each client's."""
    return float(np.mean([(occupancy * np.abs(own - other)).sum() for other in everyones]))


def critic_error(values: np.ndarray, target: np.ndarray, occupancy: np.ndarray) -> float:
    """Return the root of the mean squared error in eqs. 7 and 8."""
    return float(np.sqrt((occupancy * (values - target) ** 2).sum()))


def federation_target(mdps: Sequence[MDP], policy: np.ndarray, gamma: float) -> np.ndarray:
    """Eq. 8: at each state, the clients' exact Q, weighted by how often each client is there."""
    visits = np.array([mdp.visitation(policy, gamma) for mdp in mdps]).clip(1e-300)
    action_values = np.array([mdp.action_values(policy, gamma) for mdp in mdps])
    return np.einsum("ns,nsa->sa", visits / visits.sum(0), action_values)


def agreement(updates: np.ndarray) -> float | None:
    """Return the mean cosine between two rows of `updates`, or None unless two have moved."""
    lengths = np.sqrt((updates.astype(np.float64) ** 2).sum(1))
    directions = updates[lengths > 0] / lengths[lengths > 0, None]
    count = len(directions)
    if count < 2:
        return None
    return float(((directions.sum(0) ** 2).sum() - count) / (count * (count - 1)))
