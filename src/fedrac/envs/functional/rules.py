"""Gymnasium's functional interface and gymnax's, as one pair of functions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import jax.numpy as jnp


class Transition(NamedTuple):
    """What one step of an environment gives."""

    state: Any
    observation: Any
    reward: Any
    terminated: Any
    info: Mapping[str, Any]


class FuncEnvRules(NamedTuple):
    """The rules of one of Gymnasium's functional environments."""

    env: Any
    params: Any = None  # None leaves each method its own default
    limit: int | None = None  # of an episode's steps

    def spaces(self) -> tuple[gym.Space, gym.Space]:
        return self.env.observation_space, self.env.action_space

    def reset(self, key: Any, state: Any = None) -> tuple[Any, Any, Any]:
        """Return the first state, unless it is given, with its observation and its info."""
        state = self.env.initial(key, *self._params) if state is None else state
        observation = self.env.observation(state, key, *self._params)
        return state, observation, self._info("state_info", state)

    def step(self, key: Any, state: Any, action: Any) -> Transition:
        env = self.env
        params = self._params
        after = env.transition(state, action, key, *params)
        return Transition(
            after,
            env.observation(after, key, *params),
            env.reward(state, action, after, key, *params),
            env.terminal(after, key, *params),
            self._info("transition_info", state, action, after),
        )

    @property
    def _params(self) -> tuple[Any, ...]:
        return () if self.params is None else (self.params,)

    def _info(self, method: str, *arguments: Any) -> Any:
        return getattr(self.env, method)(*arguments, *self._params)


class GymnaxRules(NamedTuple):
    """The rules of a gymnax environment, beneath its `step`, which resets by itself."""

    env: Any
    params: Any
    limit: int | None

    def spaces(self) -> tuple[gym.Space, gym.Space]:
        from gymnax.environments.spaces import gymnax_space_to_gym_space as converted

        env = self.env
        params = self.params
        return converted(env.observation_space(params)), converted(env.action_space(params))

    def reset(self, key: Any, state: Any = None) -> tuple[Any, Any, Any]:
        observation, state = self.env.reset_env(key, self.params)
        return state, observation, {}

    def step(self, key: Any, state: Any, action: Any) -> Transition:
        observation, after, reward, done, info = self.env.step_env(key, state, action, self.params)
        if self.limit and not hasattr(self.env, "is_truncated"):  # before 1.0, `done` is either end
            done = jnp.logical_and(done, getattr(after, "time", 0) < self.limit)
        return Transition(after, observation, reward, done, info)


Rules = FuncEnvRules | GymnaxRules
