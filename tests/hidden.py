"""Tasks that hide a part of their state, or show it only in an image."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Drift(gym.Env):
    """A cart that a hidden wind blows along. It is paid for staying near 0."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(-2, 2, (1,))

    def __init__(self, steps=25, mass=1.0):
        self.limit, self.mass = steps, mass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.wind = self.np_random.uniform(-1, 1, 2)
        self.steps = 0
        return np.float32([self.place]), {}

    def step(self, action):
        self.steps += 1
        self.place += 0.2 * (action[0] + self.wind) / self.mass + 0.02 * self.np_random.normal()
        return np.float32([self.place]), -(self.place**2), False, self.steps == self.limit, {}


def pi():
    integral = 0.0

    def act(observation):
        nonlocal integral
        integral += observation[0]
        return [-0.6 * observation[0] - 0.2 * integral]

    return act


class Lanes(gym.Env):
    """Pays for never choosing the same lane twice. It shows nothing, and closes one lane."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.last, self.steps = None, 0
        self.info = {"action_mask": np.arange(3) != self.np_random.integers(3)}
        return np.zeros(1, np.float32), self.info

    def step(self, action):
        assert self.info["action_mask"][action]
        reward, self.last = float(action != self.last), action
        self.steps += 1
        return np.zeros(1, np.float32), reward, False, self.steps == 7, self.info


class Spot(gym.Env):
    """Shows a spot on the left or the right, and pays for naming its side on each of three steps.

    With `sign`, a reading beside the image may ask for the other side. With `once`, the spot is
    gone after the first step.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, side=8, sign=False, once=False):
        self.side, self.has_sign, self.once = side, sign, once
        image = spaces.Box(0, 255, (side, side, 3), np.uint8)
        both = spaces.Dict(camera=image, sign=spaces.Discrete(2))
        self.observation_space = both if sign else image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.integers(self.side, size=2)
        self.sign = int(self.np_random.integers(2)) if self.has_sign else 0
        self.steps = 0
        return self.seen(), {}

    def step(self, action):
        self.steps += 1
        is_right = self.place[1] >= self.side / 2
        return self.seen(), float(action == is_right ^ self.sign), False, self.steps == 3, {}

    def seen(self):
        image = np.full((self.side, self.side, 3), 20, np.uint8)
        if not (self.once and self.steps):
            image[:, self.place[1]] = 200
        return {"camera": image, "sign": self.sign} if self.has_sign else image
