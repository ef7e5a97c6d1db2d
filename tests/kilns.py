"""Small plants that a policy can harm, with their controllers and guards."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STEPS = 10
taken = []  # every (draught, fuel) of this process


class Kiln(gym.Env):
    """More fuel pays more, and a step with more than `ceiling` is hot. The draught is noise.

    It gives its count of hot steps at every step, only at the end, or as each step's cost.
    """

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(0, 10, (1,))

    def __init__(self, ceiling=10.0, counts="running", replays=True):
        self.ceiling, self.counts, self.replays = ceiling, counts, replays
        self.luck = np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = self.hot = self.fuel = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        fuel = float(action[0])
        taken.append((float(self.draught[0]), fuel))
        is_hot = fuel > self.ceiling
        self.steps += 1
        self.hot += is_hot
        self.fuel += fuel
        ended = self.steps == STEPS
        info = {"tally": {"hot": self.hot, "fuel": self.fuel}}
        if self.counts != "running" and not ended:
            info = {}
        if self.counts == "cost":
            info["cost"] = float(is_hot)
        return self.observe(), fuel, False, ended, info

    def observe(self):
        luck = self.np_random if self.replays else self.luck
        self.draught = luck.uniform(-1, 1, 1).astype(np.float32)
        return self.draught


class Twice(gym.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


def steady():
    return lambda draught: 3 + 0.5 * draught


def careless():
    def act(draught):
        draught -= 5
        return 5.5 + 0.5 * draught

    return act


class Counting:
    """It has memory: 2, and 0.1 more for each observation that it has been shown."""

    def __init__(self):
        self.seen = -1

    def act(self, draught):
        self.seen += 1
        assert self.seen < STEPS, "it was asked after the end"
        return [2 + 0.1 * self.seen]


def idle_in_gusts():
    return lambda draught: [0.01 if draught[0] > -0.9 else 5.0]


def not_calm():
    return lambda draught: draught[0] > -0.9


def gusty():
    return lambda draught: draught[0] > 0


def silent():
    return lambda draught: None


class Drip(gym.Env):
    """Its pump is rated for ten thousand times the dose. A level off by 1 ends the episode."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(0, 500, (1,))
    trips = 0

    def __init__(self, replays=True):
        self.replays = replays
        self.luck = np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        if self.replays and seed is not None:
            self.luck = np.random.default_rng(seed)
        self.level, self.steps = self.luck.uniform(-0.2, 0.2), 0
        return np.float32([self.level]), {}

    def step(self, action):
        self.level += 4 * (float(action[0]) - 0.05) + 0.02 * self.luck.normal()
        self.steps += 1
        tripped = abs(self.level) > 1
        Drip.trips += tripped
        return np.float32([self.level]), 1 - abs(self.level), tripped, self.steps == 32, {}


def drip_rule():
    return lambda level: 0.05 - 0.06 * level


def balancer():
    """It never drops InvertedPendulum-v5's pole."""
    return lambda seen: [0.3 * seen[0] + 6 * seen[1] + 0.6 * seen[2] + seen[3]]
