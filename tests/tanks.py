"""Small plants with known returns, and controllers for them."""

import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import fedrac

STEPS = 10


class Tank(gym.Env):
    """Pays −(valve − demand)² a step, and once a bonus of up to `luck`. The demand is observed."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(0, 10, (1,))

    def __init__(self, gain=2.0, luck=0.0, log=""):
        self.gain, self.luck, self.log = gain, luck, log

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.bonus = 0, self.luck * self.np_random.random()
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        error = self.error(action)
        if self.log:
            with Path(self.log).open("a") as log:
                print(error, file=log)
        self.steps += 1
        ended = self.steps == STEPS
        return self.observe(), self.bonus * ended - error**2, False, ended, {}

    def observe(self):
        self.level = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.level

    def error(self, action):
        return float(action[0]) - (5 + self.gain * float(self.level[0]))


class Switch(Tank):
    """Its three settings are numbered from 1, and each suits a third of the levels."""

    action_space = spaces.Discrete(3, start=1)

    def error(self, action):
        return float(action != by_thirds()(self.level))


class Fragile(Tank):
    def step(self, action):
        if action[0] > 9:
            raise OverflowError("the tank burst")
        return super().step(action)


class Gated(Tank):
    """It stands still for as long as the file `gate` exists."""

    def __init__(self, gate):
        super().__init__()
        self.gate = Path(gate)

    def reset(self, *, seed=None, options=None):
        while self.gate.exists():
            time.sleep(0.01)
        return super().reset(seed=seed)


def exact(gain=2.0):
    return lambda level: 5 + gain * level


def offset(gain=2.0):
    """It earns −1 a step."""
    return lambda level: 6 + gain * level


def by_thirds():
    return lambda level: 1 + int(level[0] > -1 / 3) + int(level[0] > 1 / 3)


class Drifting:
    """Its error is 0.3 times the steps since it was made, which nothing observed shows."""

    def __init__(self, gain=2.0):
        self.gain, self.steps = gain, -1

    def __call__(self, level):
        self.steps += 1
        return 5 + self.gain * level + 0.3 * self.steps


class UpThenDown(fedrac.FedAvg):
    """It sets the valve to 2.5 in round 1, and 1.25 higher in each round after."""

    def aggregate(self, weights, updates, memory):
        weights = 0 * weights
        if self.scope.network == "actor":
            weights[self.scope.layout["1/biases"].span] = (self.scope.round - 3) / 4
        return weights, memory


class Boiler(Tank):
    """Its valve has no bounds, and wants thousands. Its rewards are in millions too."""

    action_space = spaces.Box(-np.inf, np.inf, (1,))

    def error(self, action):
        return float(action[0]) - 1000 * (5 + self.gain * float(self.level[0]))


class Guarded(Switch):
    """Above a level of 0, its first setting is illegal."""

    def action_masks(self):
        return np.array([self.level[0] <= 0, True, True])

    def step(self, action):
        assert self.action_masks()[action - 1]
        return super().step(action)


class Store(gym.Env):
    """What is stored in one step is sold in the next, at a profit. The weather costs far more."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.weather = np.random.default_rng(seed).normal(size=STEPS + 1)  # None is a new draw
        self.steps, self.stored = 0, 0.0
        return np.array([0, self.weather[0]], np.float32), {}

    def step(self, action):
        self.steps += 1
        reward = 1.5 * self.stored - float(action[0]) - 100 * (3 + self.weather[self.steps])
        self.stored = float(action[0])
        observation = np.array([self.stored, self.weather[self.steps]], np.float32)
        return observation, reward, False, self.steps == STEPS, {}


def in_thousands(gain=2.0):
    return lambda level: 1000 * (5.1 + gain * level)


def idle():
    return lambda observation: [0.0]
