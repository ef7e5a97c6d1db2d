"""A finite Markov decision process, solved exactly. A policy is an array [states, actions]."""

from typing import NamedTuple

import numpy as np


class MDP(NamedTuple):
    """A finite Markov decision process, whose values can be worked out exactly."""

    transitions: np.ndarray  # [states, actions, next states]
    rewards: np.ndarray  # [states, actions]
    start: np.ndarray  # [states]

    def values(self, policy: np.ndarray, gamma: float) -> np.ndarray:
        """V = (I − γP)⁻¹ r."""
        return np.linalg.solve(self._discounting(policy, gamma), (policy * self.rewards).sum(1))

    def action_values(self, policy: np.ndarray, gamma: float) -> np.ndarray:
        return self.rewards + gamma * self.transitions @ self.values(policy, gamma)

    def expected_return(self, policy: np.ndarray, gamma: float) -> float:
        """Return η, of eq. 1."""
        return float(self.start @ self.values(policy, gamma))

    def visitation(self, policy: np.ndarray, gamma: float) -> np.ndarray:
        """Return the discounted visitation frequency ρ, scaled to sum to 1."""
        return (1 - gamma) * np.linalg.solve(self._discounting(policy, gamma).T, self.start)

    def _discounting(self, policy: np.ndarray, gamma: float) -> np.ndarray:
        return np.eye(len(self.start)) - gamma * np.einsum("sa,san->sn", policy, self.transitions)
