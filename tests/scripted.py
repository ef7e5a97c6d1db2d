"""Runs whose policy in each round is a known constant, so that every score is known too."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from helpers import small_on

import fedrac

STEPS = 10


class Scripted(fedrac.FedAvg):
    """After round n, the policy always takes `options["actions"][n - 1]`."""

    def aggregate(self, weights, updates, memory):
        if self.scope.network != "actor":
            return weights, memory
        return constant_actor(weights, self.scope.options["actions"][self.scope.round - 1]), memory


def constant_actor(like, action):
    actor = np.zeros_like(like)
    actor[-2:] = action, -8  # the last bias, and the logarithm of the noise
    return actor


class Throttle(gym.Env):
    """Pays `base` + the action at each of ten steps. Past `limit`, the `fault` happens."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, limit=9.0, fault="raises", base=0.0, ends="truncated"):
        self.limit, self.fault, self.base, self.ends = limit, fault, base, ends

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.total = 0, 0.0
        return self.np_random.normal(size=1), {}

    def step(self, action):
        self.steps += 1
        self.total += float(action[0])
        # Only a steady action trips it, so that the first policy's noise does not.
        is_tripped = self.steps >= 3 and abs(self.total / self.steps - action[0]) < 1e-3 < (
            action[0] - self.limit
        )
        if is_tripped and self.fault == "raises":
            raise OverflowError("the valve is stuck")
        ending = self.fault if is_tripped else self.ends if self.steps == STEPS else None
        reward = self.base + float(action[0])
        return (
            self.np_random.normal(size=1),
            reward,
            ending == "terminated",
            ending == "truncated",
            {},
        )


def idle():
    return lambda observation: [0.0]


def scripted(actions, settings=None):
    """Return the settings of a run with one round, and one evaluation, for each action."""
    return small_on(
        "scripted:Throttle",
        {
            "population.controller": "scripted:idle",
            "federation.strategy": "scripted:Scripted",
            "federation.options.actions": actions,
            "federation.rounds": len(actions),
            "evaluation.every": 1,
            "evaluation.episodes": 6,
            "evaluation.references": ["controller"],
        }
        | (settings or {}),
    )


def action_of(policy):
    return round(float(policy.act([0.0])[0]), 3)
