"""Hopper and Half Cheetah, with nothing between one `mj_step` and the next but the policy.

They play Gymnasium's own episodes, and its environment still resets them. Rewards, and all else
that no action depends on, are worked out afterwards for many steps at once.
"""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from fedrac.models.policy import Policy
from fedrac.rollouts.describe import describe
from fedrac.rollouts.mujoco_loop import Loop
from fedrac.rollouts.steps import BadStep, Episode, Rollout, Steps

EPISODE_STEPS = 1000


class Rules(NamedTuple):
    """A walker is paid for its speed along x, and charged for its effort."""

    effort_cost: float
    top_seen_speed: float = np.inf
    upright: tuple[tuple[float, float], ...] = ()  # bounds. It is paid 1 for each step within them


# Of its x, its height, its angle, and its other joints and speeds
HOPPER_UPRIGHT = ((-np.inf, np.inf), (0.7, np.inf), (-0.2, 0.2), *[(-100, 100)] * 9)
RULES = {"Hopper-v5": Rules(0.001, 10, HOPPER_UPRIGHT), "HalfCheetah-v5": Rules(0.1)}


class Walker:
    def __init__(self, env: gym.Env, rules: Rules) -> None:
        self.env, self.rules, self.spaces = env, rules, describe(env)
        robot: Any = env.unwrapped
        self._robot = robot
        self._sight = np.full(self.spaces.observation_size, np.inf, np.float32)
        self._sight[-robot.model.nv :] = rules.top_seen_speed
        self._age: int | None = None  # None until the first reset
        self._total = 0.0

    def collect(self, policy: Policy, noise: np.ndarray, seed: int) -> Rollout:
        """A second call carries on where the first stopped."""
        loop, stretches, episodes = (
            Loop(self._robot, policy, self._sight, self.rules.upright),
            [],
            [],
        )
        if self._age is None:
            self._reset(seed)
        while len(noise):
            stretches.append(steps := self._walk(loop, noise))
            noise = noise[len(steps.rewards) :]
            if steps.terminated[-1] or steps.truncated[-1]:
                episodes.append(Episode(self._total, {}, self._age, bool(steps.terminated[-1])))
                self._reset()
        return Rollout(Steps.joined(stretches), episodes)

    def play(
        self, policy: Policy, seed: int, max_steps: int, rng: np.random.Generator | None
    ) -> Episode:
        shape = min(max_steps, EPISODE_STEPS), self.spaces.actions.outputs
        noise = policy.noise(rng, shape[0]) if rng else np.zeros(shape, np.float32)
        self._reset(seed)
        steps = self._walk(Loop(self._robot, policy, self._sight, self.rules.upright), noise)
        fell = bool(steps.terminated[-1])
        ended = fell or steps.truncated[-1]
        return Episode(self._total, {} if ended else {"cut": 1}, self._age, fell)

    def close(self) -> None:
        self.env.close()

    def _reset(self, seed: int | None = None) -> None:
        self.env.reset(seed=seed)
        self._age, self._total = 0, 0.0

    def _walk(self, loop: Loop, noise: np.ndarray) -> Steps:
        """Until the episode or the noise ends."""
        assert self._age is not None
        robot, rules = self._robot, self.rules
        states, draws = loop(noise[: EPISODE_STEPS - self._age])
        if not np.isfinite(states).all():
            raise BadStep("The robot's state holds NaN or infinity.")
        seen = states[:, 1:].astype(np.float32).clip(-self._sight, self._sight)
        last = zip(states[-1].tolist(), rules.upright, strict=False)
        fell = not all(low < number < high for number, (low, high) in last)
        terminated, truncated = np.zeros((2, len(draws)), bool)
        self._age += len(draws)
        terminated[-1], truncated[-1] = fell, self._age == EPISODE_STEPS
        efforts = np.square(draws.clip(-1, 1)).sum(1)
        upright = bool(rules.upright) & ~terminated
        rewards = np.diff(states[:, 0]) / robot.dt - rules.effort_cost * efforts + upright
        self._total += float(rewards.sum())
        return Steps(seen[:-1], draws, rewards, seen[1:], terminated, truncated)
