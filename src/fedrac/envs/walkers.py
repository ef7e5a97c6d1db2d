"""Hopper and Half Cheetah with lean steps. Gymnasium's own add half again to MuJoCo's time.

Resets, spaces and physics stay Gymnasium's. These apply only with its default arguments.
"""

from typing import Any

import gymnasium as gym
import mujoco
import numpy as np

Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]

EPISODE_STEPS = 1000


class Walker(gym.Wrapper):
    """Paid for its speed along x, and charged for its effort."""

    effort_cost: float

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        robot: Any = env.unwrapped
        self._physics = robot.model, robot.data, robot.frame_skip
        self._controls, self._positions, self._speeds = (
            robot.data.ctrl, robot.data.qpos, robot.data.qvel
        )  # fmt: skip
        self._seen_positions = self._positions[1:]
        self._seconds = robot.dt
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._steps = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: np.ndarray) -> Step:
        before = self._positions.item(0)
        self._controls[:] = action
        mujoco.mj_step(*self._physics)
        self._steps += 1
        speed = (self._positions.item(0) - before) / self._seconds
        reward = speed - self.effort_cost * float(action.dot(action))
        observation = np.concatenate((self._seen_positions, self._speeds))
        return observation, reward, False, self._steps >= EPISODE_STEPS, {}


class HalfCheetah(Walker):
    effort_cost = 0.1


class Hopper(Walker):
    """Also paid for staying upright. It sees its speeds clipped at ±10."""

    effort_cost = 0.001

    def step(self, action: np.ndarray) -> Step:
        observation, reward, _, truncated, info = Walker.step(self, action)
        height, angle, *others = observation.tolist()
        largest = max(map(abs, others))
        upright = height > 0.7 and abs(angle) < 0.2 and largest < 100
        if largest > 10:
            self._speeds.clip(-10, 10, out=observation[-len(self._speeds) :])
        return observation, reward + upright, not upright, truncated, info


WALKERS = {"Hopper-v5": Hopper, "HalfCheetah-v5": HalfCheetah}
