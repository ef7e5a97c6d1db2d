"""Pure functions as an ordinary Gymnasium environment, for wrappers, controllers and checks."""

from typing import Any

import gymnasium as gym
import jax
import numpy as np

from fedrac.envs.functional.dynamics import compiled_for_each_blueprint, dynamics_of, next_keys
from fedrac.envs.functional.rules import FuncEnvRules, Rules


class JaxEnv(gym.Env):
    def __init__(self, rules: Rules, render_mode: str | None = None) -> None:
        self.rules, self.dynamics = rules, dynamics_of(rules)
        self.observation_space, self.action_space = self.dynamics.spaces
        self.metadata = {"render_modes": ["rgb_array"] * isinstance(rules, FuncEnvRules)}
        self.render_mode = render_mode
        self._key: Any = None
        self._canvas: Any = None

    def jax_rules(self) -> Rules:
        return self.rules

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        if seed is not None or self._key is None:
            self._key = key_of(int(self.np_random.integers(2**31)) if seed is None else seed)
        blueprint, numbers, *_ = self.dynamics
        self._key, self._state, *seen = _reset(blueprint)(numbers, self._key)
        self._age = 0
        observation, info = jax.device_get(seen)
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        blueprint, numbers, *_ = self.dynamics
        self._key, self._state, *rest = _step(blueprint)(numbers, self._key, self._state, action)
        observation, reward, terminated, info = jax.device_get(rest)
        self._age += 1
        return observation, reward.item(), bool(terminated), self._age == self.rules.limit, info

    def render(self) -> Any:
        if self.render_mode not in self.metadata["render_modes"]:
            return None
        env = self.rules.env
        canvas = env.render_init() if self._canvas is None else self._canvas
        self._canvas, image = env.render_image(self._state, canvas)
        return image

    def close(self) -> None:
        if self._canvas is not None:
            self.rules.env.render_close(self._canvas)
            self._canvas = None


def key_of(seed: int) -> np.ndarray:
    """jax.random.PRNGKey(seed), without its dispatch."""
    return np.array([0, seed % 2**32], np.uint32)


@compiled_for_each_blueprint
def _reset(rules: Rules, key: jax.Array) -> tuple[Any, ...]:
    used, kept = next_keys(key)
    return kept, *rules.reset(used)


@compiled_for_each_blueprint
def _step(rules: Rules, key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
    used, kept = next_keys(key)
    return kept, *rules.step(used, state, action)
