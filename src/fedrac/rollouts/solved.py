"""Run a tabular environment: steps are sampled, but every return is exact."""

from collections.abc import Iterable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics

from fedrac.core.errors import BadInput
from fedrac.core.spaces.actions import softmax
from fedrac.envs.stock import is_unchanged
from fedrac.envs.tabular import TabularEnv
from fedrac.mdp import MDP
from fedrac.models.policy import Policy
from fedrac.rollouts.actors import MakeActor, fastest_actor
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.trajectory import Episode, Rollout

ONLOOKERS = (OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics)


class _Restarts(gym.Wrapper):
    """Cutting episodes off at the rate 1 − γ draws states from the discounted visitation."""

    def __init__(self, env: gym.Env, gamma: float) -> None:
        super().__init__(env)
        self.gamma = gamma

    def step(self, action: Any) -> Any:
        observation, reward, terminated, _, info = self.env.step(action)
        return observation, reward, terminated, self.np_random.random() > self.gamma, info


def own_mdp(env: gym.Env) -> MDP | None:
    """Return a tabular environment's dynamics, or None if a wrapper or subclass may alter them."""
    while type(env) in ONLOOKERS:
        env = env.env  # type: ignore[attr-defined]
    is_plain = isinstance(env, TabularEnv) and is_unchanged(env, ("reset", "step", "_draw"))
    return env.mdp if is_plain else None  # type: ignore[attr-defined]


class TabularSimulator(GymSimulator):
    """Samples a tabular problem's returns. With the restarts, their mean is the discounted one."""

    def __init__(
        self,
        env: gym.Env,
        mdp: MDP,
        gamma: float,
        timeout: float,
        make_actor: MakeActor = fastest_actor,
    ) -> None:
        if gamma == 1:
            raise BadInput("A tabular problem never ends, so ppo.gamma should be below 1.")
        super().__init__(_Restarts(env, gamma), timeout, make_actor=make_actor)
        self.mdp = mdp
        self.gamma = gamma

    def collect(self, policy: Policy, noise: Iterable[np.ndarray], seed: int) -> Rollout:
        return super().collect(policy, noise, seed)._replace(mdp=self.mdp)


class SolvedSimulator(TabularSimulator):
    """Works a tabular problem's returns out exactly."""

    def collect(self, policy: Policy, noise: Iterable[np.ndarray], seed: int) -> Rollout:
        rollout = super().collect(policy, noise, seed)
        return rollout._replace(episodes=[self.play(policy, seed, 0, None)])

    def play(
        self, policy: Policy, seed: int, max_steps: int, rng: np.random.Generator | None
    ) -> Episode:
        return Episode(self.mdp.expected_return(as_table(policy), self.gamma), {})


def every_state(policy: Policy) -> np.ndarray:
    """Return each value of a Discrete observation, as the networks see it."""
    return policy.normalise(np.eye(policy.spaces.observation_size, dtype=np.float32))


def as_table(policy: Policy) -> np.ndarray:
    return softmax(policy.network(every_state(policy)))
