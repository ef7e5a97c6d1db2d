"""The shifted Mountain Car, through Gymnasium's functional interface."""

from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.experimental.functional import FuncEnv

STARTS = (-0.6, -0.4)


class FunctionalCar(FuncEnv):
    """A state is (position, velocity). The constants are those of Gymnasium's car, by its names."""

    observation_space = gym.spaces.Box(*np.array([[-1.2, -0.07], [0.6, 0.07]], np.float32))
    action_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
    shift = 0.0
    power = 0.0015
    max_speed = 0.07
    min_action = -1.0
    max_action = 1.0
    min_position = -1.2
    max_position = 0.6
    goal_position = 0.45
    goal_velocity = 0.0

    def initial(self, rng: Any, params: None = None) -> jax.Array:
        return jnp.stack([jax.random.uniform(rng, (), jnp.float32, *STARTS), 0])

    def initial_states(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return the states that Gymnasium's car would draw from `rng`, one after another."""
        return np.column_stack([rng.uniform(*STARTS, count), np.zeros(count)]).astype(np.float32)

    def transition(self, state: Any, action: Any, rng: Any, params: None = None) -> jax.Array:
        force = (action[0] + self.shift).clip(self.min_action, self.max_action)
        velocity = state[1] + (self.power * force - 0.0025 * jnp.cos(3 * state[0]))
        velocity = velocity.clip(-self.max_speed, self.max_speed)
        position = (state[0] + velocity).clip(self.min_position, self.max_position)
        is_stopped = (position == self.min_position) & (velocity < 0)
        return jnp.stack([position, jnp.where(is_stopped, 0, velocity)])

    def observation(self, state: Any, rng: Any, params: None = None) -> Any:
        return state

    def reward(self, state: Any, action: Any, after: Any, rng: Any, params: None = None) -> Any:
        return 100 * self.terminal(after, rng) - 0.1 * (action[0] + self.shift) ** 2

    def terminal(self, state: Any, rng: Any, params: None = None) -> Any:
        return (state[0] >= self.goal_position) & (state[1] >= self.goal_velocity)
