"""Run a tabular environment: steps are sampled, but every return is exact."""

from typing import Any

import gymnasium as gym
import numpy as np

from fedrac.core.errors import BadInput
from fedrac.core.spaces.actions import softmax
from fedrac.mdp import MDP
from fedrac.models.networks import forward
from fedrac.models.policy import Policy
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.steps import Episode, Rollout


class _Restarts(gym.Wrapper):
    """Cutting episodes off at the rate 1 − γ draws states from the discounted visitation."""

    def __init__(self, env: gym.Env, gamma: float) -> None:
        super().__init__(env)
        self.gamma = gamma

    def step(self, action: Any) -> Any:
        observation, reward, terminated, _, info = self.env.step(action)
        return observation, reward, terminated, self.np_random.random() > self.gamma, info


class SolvedSimulator(GymSimulator):
    def __init__(self, env: gym.Env, mdp: MDP, gamma: float, timeout: float) -> None:
        if gamma == 1:
            raise BadInput("A tabular problem never ends, so ppo.gamma should be below 1.")
        super().__init__(_Restarts(env, gamma), timeout)
        self.mdp, self.gamma = mdp, gamma

    def collect(self, policy: Policy, noise: np.ndarray, seed: int) -> Rollout:
        steps = super().collect(policy, noise, seed).steps
        return Rollout(steps, [self.play(policy, seed, 0, None)], self.mdp)

    def play(
        self, policy: Policy, seed: int, max_steps: int, rng: np.random.Generator | None
    ) -> Episode:
        return Episode(self.mdp.expected_return(as_table(policy), self.gamma), {})


def every_state(policy: Policy) -> np.ndarray:
    """Each value of a Discrete observation, as the networks see it."""
    return policy.normalise(np.eye(policy.spaces.observation_size, dtype=np.float32))


def as_table(policy: Policy) -> np.ndarray:
    return softmax(forward(policy.layers, every_state(policy)))
