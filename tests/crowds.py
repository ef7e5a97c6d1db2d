"""Environments for stepping copies, and a way to get one client's rollout."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from helpers import random_policy, small_on
from probes import Counter

from fedrac.rollouts.copies import Copies
from fedrac.rollouts.simulator import open_simulator


def copies_of(env, width, settings=None, params=None):
    config = small_on(env, {"population.envs_per_client": width} | (settings or {}))
    return Copies(open_simulator(config, 0, params or {}), config, 0, params or {})


def policy_and_noise(simulator, steps):
    policy = random_policy(simulator.spaces)
    return policy, policy.noise(np.random.default_rng(0), steps)


def collected(simulator, steps, seed=0):
    return simulator.collect(*policy_and_noise(simulator, steps), seed)


def assert_same_rollouts(ours, theirs, atol=0.0):
    for name, one, other in zip(ours.steps._fields, ours.steps, theirs.steps, strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=atol, err_msg=name)
    np.testing.assert_array_equal(ours.masks, theirs.masks)
    assert [each[1:] for each in ours.episodes] == [each[1:] for each in theirs.episodes]
    totals = ([each.total for each in rollout.episodes] for rollout in (ours, theirs))
    np.testing.assert_allclose(*totals, rtol=1e-6, atol=20 * atol)


class Walk(gym.Env):
    """Drifts at random, ends beyond ±1, and tallies its steps."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, pay=1.0):
        self.pay, self.seen = pay, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen[:], self.age = self.np_random.uniform(-0.5, 0.5), 0
        return self.seen, {}

    def step(self, action):
        self.seen += 0.3 * action + self.np_random.normal(0, 0.2)
        self.age += 1
        ended = abs(self.seen[0]) > 1
        return self.seen, self.pay, ended, False, {"tally": {"steps": self.age}}


def timed(make, steps=6):
    return lambda: gym.wrappers.TimeLimit(make(), steps)


class Logged(Counter):
    """Each one notes what happens to it."""

    made: ClassVar = []

    def __init__(self, fails_to_close=False):
        super().__init__()
        self.events, self.fails_to_close = [], fails_to_close
        self.made.append(self)

    def reset(self, *, seed=None, options=None):
        self.events.append("reset")
        return super().reset(seed=seed)

    def on_pause(self):
        self.events.append("pause")

    def close(self):
        self.events.append("close")
        assert not self.fails_to_close
