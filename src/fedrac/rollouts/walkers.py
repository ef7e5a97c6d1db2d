"""Hopper and Half Cheetah, with little between one `mj_step` and the next but the policy.

They play Gymnasium's own episodes, and its environment still resets them. Rewards, and all else
that no action depends on, are worked out afterwards for many steps at once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import mujoco
import numpy as np

from fedrac.models.policy import Policy
from fedrac.rollouts.describe import describe
from fedrac.rollouts.stepper import stepper
from fedrac.rollouts.steps import BadStep, Episode, Rollout, Steps

EPISODE_STEPS = 1000


class Rules(NamedTuple):
    """A walker is paid for its speed along x, and charged for its effort."""

    effort_cost: float
    top_seen_speed: float = np.inf
    can_fall: bool = False  # and is then paid 1 for each step that it stays upright


RULES = {"Hopper-v5": Rules(0.001, 10, can_fall=True), "HalfCheetah-v5": Rules(0.1)}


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
        outputs, stretches, episodes = stepper(policy, self._sight), [], []
        if self._age is None:
            self._reset(seed)
        while len(noise):
            stretches.append(steps := self._walk(outputs, noise))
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
        steps = self._walk(stepper(policy, self._sight), noise)
        fell = bool(steps.terminated[-1])
        ended = fell or steps.truncated[-1]
        return Episode(self._total, {} if ended else {"cut": 1}, self._age, fell)

    def close(self) -> None:
        self.env.close()

    def _reset(self, seed: int | None = None) -> None:
        self.env.reset(seed=seed)
        self._age, self._total = 0, 0.0

    def _walk(self, outputs: Callable[[np.ndarray], np.ndarray], noise: np.ndarray) -> Steps:
        """Until the episode or the noise ends."""
        assert self._age is not None
        robot, rules = self._robot, self.rules
        noise = noise[: EPISODE_STEPS - self._age]
        xs, seen, draws, fell = _simulate(robot, outputs, noise, rules.can_fall)
        if not np.isfinite(seen).all():
            raise BadStep("The robot's state holds NaN or infinity.")
        seen = seen.clip(-self._sight, self._sight)
        terminated, truncated = np.zeros((2, len(draws)), bool)
        self._age += len(draws)
        terminated[-1], truncated[-1] = fell, self._age == EPISODE_STEPS
        efforts = np.square(draws.clip(-1, 1)).sum(1)
        upright = rules.can_fall & ~terminated
        rewards = np.diff(xs) / robot.dt - rules.effort_cost * efforts + upright
        self._total += float(rewards.sum())
        return Steps(seen[:-1], draws, rewards, seen[1:], terminated, truncated)


def _simulate(
    robot: Any, outputs: Callable[[np.ndarray], np.ndarray], noise: np.ndarray, can_fall: bool
) -> tuple[list[float], np.ndarray, np.ndarray, bool]:
    """Each state's x and the rest of it, the draws between the states, and whether it fell."""
    model, data, frames, step = robot.model, robot.data, robot.frame_skip, mujoco.mj_step
    controls, positions, joints, speeds = data.ctrl, data.qpos, data.qpos[1:], data.qvel
    state = np.concatenate((joints, speeds), dtype=np.float32)
    seen_joints, seen_speeds = state[: len(joints)], state[len(joints) :]
    xs, states, draws, fell = [positions.item(0)], [state.tobytes()], noise.copy(), False
    for draw in draws:
        draw += outputs(state)
        controls[...] = draw  # MuJoCo clips it to the bounds
        step(model, data, frames)
        seen_joints[...], seen_speeds[...] = joints, speeds
        xs.append(positions.item(0))
        states.append(state.tobytes())
        if can_fall and (fell := not _is_upright(*joints.tolist(), *speeds.tolist())):
            break
    seen = np.frombuffer(b"".join(states), np.float32).reshape(len(xs), -1)
    return xs, seen, draws[: len(xs) - 1], fell


def _is_upright(height: float, angle: float, *others: float) -> bool:
    return height > 0.7 and abs(angle) < 0.2 and min(others) > -100 and max(others) < 100
