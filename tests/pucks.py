"""An environment of pure functions."""

from typing import NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.experimental.functional import FuncEnv


class Ice(NamedTuple):
    pay: float = 1.0
    wind: float = 0.2


class Puck(FuncEnv):
    """Drifts at random, and ends beyond ±1."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))
    max_episode_steps = 6
    push = 0.3

    def get_default_params(self):
        return Ice()

    def initial(self, rng, params=Ice()):  # noqa: B008
        return jax.random.uniform(rng, (1,), minval=-0.5, maxval=0.5)

    def transition(self, state, action, rng, params=Ice()):  # noqa: B008
        return state + self.push * action + params.wind * jax.random.normal(rng)

    def observation(self, state, rng, params=None):
        return state

    def reward(self, state, action, after, rng, params=Ice()):  # noqa: B008
        return params.pay

    def terminal(self, state, rng, params=None):
        return jnp.abs(state[0]) > 1

    def transition_info(self, state, action, after, params=None):
        return {"tally": {"right": after[0] > 0}}
