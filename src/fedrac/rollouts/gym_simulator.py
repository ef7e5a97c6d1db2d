"""Run a policy in any Gymnasium environment."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np

from fedrac.models.policy import Policy
from fedrac.rollouts.describe import describe
from fedrac.rollouts.randomness import seed_global_generators
from fedrac.rollouts.stepper import stepper
from fedrac.rollouts.steps import Episode, Rollout, Steps
from fedrac.rollouts.watchdog import watch

RESERVED = ("return", "worst", "seconds", "left_out", "cut", "id", "params", "clients")


class BadStep(Exception):
    """The environment returned something that cannot be learned from."""


class GymSimulator:
    """`reseed` is told the seed of each reset that has one."""

    def __init__(
        self, env: gym.Env, timeout: float, reseed: Callable[[int], None] | None = None
    ) -> None:
        self.env, self.timeout, self._reseed = env, timeout, reseed
        self.spaces = describe(env)
        self._flatten = _flattener(env.observation_space)
        self._ones = np.ones(self.spaces.observation_size, np.float32)
        self._observation: np.ndarray | None = None  # None until the first reset
        self._total = 0.0

    def collect(self, policy: Policy, noise: np.ndarray, seed: int) -> Rollout:
        """A step for each row of `noise`. A second call carries on where the first stopped."""
        outputs, decode = stepper(policy), self.spaces.actions.decode
        rows, episodes = [], []
        seed_global_generators(seed)
        with watch(self.timeout) as still_alive:
            observation = self._reset(seed) if self._observation is None else self._observation
            for jitter in noise:
                still_alive()
                scores = outputs(observation) + jitter
                after, reward, terminated, truncated, info = self._step(decode(scores))
                rows.append((observation, scores, reward, after, terminated, truncated))
                observation = after
                if terminated or truncated:
                    episodes.append(Episode(self._total, _tally(info)))
                    observation = self._reset()
        self._observation = observation
        steps = Steps(*map(np.array, zip(*rows, strict=True)))
        return Rollout(steps._replace(draws=self.spaces.actions.draws(steps.draws)), episodes)

    def play(
        self, policy: Policy, seed: int, max_steps: int, rng: np.random.Generator | None
    ) -> Episode:
        """One episode, of sampled actions if there is an `rng`."""
        outputs, decode = stepper(policy), self.spaces.actions.decode
        seed_global_generators(seed)
        with watch(self.timeout) as still_alive:
            observation = self._reset(seed)
            for _ in range(max_steps):
                still_alive()
                scores = outputs(observation)
                if rng:
                    scores += policy.noise(rng, 1)[0]
                observation, _, terminated, truncated, info = self._step(decode(scores))
                if terminated or truncated:
                    return Episode(self._total, _tally(info))
        return Episode(self._total, {"cut": 1})

    def close(self) -> None:
        with watch(self.timeout):
            getattr(self.env, "close", lambda: None)()

    def _reset(self, seed: int | None = None) -> np.ndarray:
        if self._reseed and seed is not None:
            self._reseed(seed)
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise BadStep("reset() should return (observation, info), as in Gymnasium.")
        self._total = 0.0
        return self._checked(result[0], "reset")

    def _step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Any]:
        result = self.env.step(action)
        try:
            observation, reward, terminated, truncated, info = result
            reward = reward.item() if isinstance(reward, np.ndarray) else float(reward)
        except (TypeError, ValueError):
            raise BadStep(
                "step() should return (observation, reward, terminated, truncated, info), "
                "as in Gymnasium, with one number for the reward."
            ) from None
        if not math.isfinite(reward):
            raise BadStep(f"step() returned a reward that is not finite: {reward}.")
        self._total += reward
        return self._checked(observation, "step"), reward, bool(terminated), bool(truncated), info

    def _checked(self, observation: Any, method: str) -> np.ndarray:
        """A flat copy. Checked at once, so that no machine is ever sent a NaN action."""
        try:
            flat = self._flatten(observation)
            finite = math.isfinite(flat.dot(self._ones))
        except (IndexError, KeyError, TypeError, ValueError) as error:
            space = self.env.observation_space
            raise BadStep(
                f"{method}() returned an observation that does not fit {space}."
            ) from error
        if not finite:
            raise BadStep(f"{method}() returned an observation that holds NaN or infinity.")
        return flat


def _flattener(space: gym.Space) -> Callable[[Any], np.ndarray]:
    if isinstance(space, gym.spaces.Box):
        return lambda observation: np.array(observation, np.float32).ravel()
    return lambda observation: np.array(gym.spaces.flatten(space, observation), np.float32)


def _tally(info: Any) -> dict[str, float]:
    """The finite numbers in info["tally"], but for names that fedrac's own scores have."""
    counts = info.get("tally") if isinstance(info, dict) else None
    return {
        str(name): float(count)
        for name, count in (counts.items() if isinstance(counts, dict) else ())
        if isinstance(count, Real | np.bool_) and math.isfinite(count) and name not in RESERVED
    }
