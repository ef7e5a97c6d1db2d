"""Pure functions as an ordinary Gymnasium environment, for wrappers, controllers and checks."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import jax
import numpy as np
from gymnasium.experimental.functional import FuncEnv

from fedrac.envs.functional.dynamics import (
    Dynamics,
    compiled_for_each_blueprint,
    dynamics_of,
    next_keys,
)
from fedrac.envs.functional.rules import Rules


class JaxEnv(gym.Env):
    """A Gymnasium environment that steps by pure functions in JAX."""

    def __init__(self, rules: Rules, render_mode: str | None = None) -> None:
        self.rules = rules
        self.dynamics: Dynamics | None = None
        try:
            self.dynamics = dynamics_of(rules)
        except Exception as error:  # a real fault shows again in the first step
            self.why_not_compiled = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        spaces = self.dynamics.spaces if self.dynamics else rules.spaces()
        self.observation_space, self.action_space = spaces
        self.metadata = {"render_modes": ["rgb_array"] * _can_draw(rules.env)}
        self.render_mode = render_mode
        self._key: Any = None
        self._canvas: Any = None

    def jax_rules(self) -> Rules | None:
        return self.rules if self.dynamics else None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        if seed is not None or self._key is None:
            self._key = key_of(int(self.np_random.integers(2**31)) if seed is None else seed)
        self._key, self._state, *seen = self._call(_reset, self._key)
        self._age = 0
        observation, info = jax.device_get(seen)
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        self._key, self._state, *rest = self._call(_step, self._key, self._state, action)
        observation, reward, terminated, info = jax.device_get(rest)
        self._age += 1
        truncated = self._age == self.rules.limit
        return observation, np.asarray(reward).item(), bool(terminated), truncated, info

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

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self.dynamics:
            return function(self.rules, *arguments)
        blueprint, numbers, *_ = self.dynamics
        return _COMPILED[function](blueprint)(numbers, *arguments)


def _can_draw(env: Any) -> bool:
    return isinstance(env, FuncEnv) and type(env).render_image is not FuncEnv.render_image


def key_of(seed: int) -> np.ndarray:
    """Return jax.random.PRNGKey(seed), without the cost of its dispatch."""
    return np.array([0, seed % 2**32], np.uint32)


def _reset(rules: Rules, key: jax.Array) -> tuple[Any, ...]:
    used, kept = next_keys(key)
    return kept, *rules.reset(used)


def _step(rules: Rules, key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
    used, kept = next_keys(key)
    return kept, *rules.step(used, state, action)


_COMPILED: dict[Any, Any] = {each: compiled_for_each_blueprint(each) for each in (_reset, _step)}
