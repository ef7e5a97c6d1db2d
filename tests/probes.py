"""Tiny environments, each made to show one thing."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Observes how many steps its episode has had, and pays 1 a step."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=5, terminates=False, reuses_array=False, reward=1.0):
        self.length, self.terminates, self.reward = length, terminates, reward
        self.array = np.zeros(1, np.float32) if reuses_array else None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        ended = self.steps == self.length
        return (
            self.observe(),
            self.reward,
            ended and self.terminates,
            ended and not self.terminates,
            {},
        )

    def observe(self):
        array = np.zeros(1, np.float32) if self.array is None else self.array
        array[0] = self.steps
        return array


class Constant(Counter):
    def observe(self):
        return np.full(1, 7, np.float32)


class Throttle(Counter):
    """Pays its action, times `reward`."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.reward * float(action[0]), *rest


class Faulty(Counter):
    def __init__(self, fault="none", flag=""):
        super().__init__()
        self.fault, self.flag = fault, flag

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.fault == "raises":
            raise ZeroDivisionError("the boiler is empty")
        if self.fault == "quits":
            sys.exit(3)
        if self.fault == "hangs":
            time.sleep(1000)
        if self.fault == "dawdles":
            time.sleep(0.003)
        if self.fault == "segfaults":
            ctypes.string_at(0)
        if self.fault == "dies once" and not Path(self.flag).exists():
            Path(self.flag).touch()
            os._exit(9)
        if self.fault == "prints":
            print("chatter")
        if self.fault == "old api":
            return observation, reward, False, {}
        if self.fault == "nan observation":
            observation[0] = np.nan
        return observation, np.nan if self.fault == "nan reward" else reward, *rest


class Sloppy(Counter):
    """Draws from NumPy's global generator."""

    def observe(self):
        return np.random.normal(size=1).astype(np.float32)


class Spaced(gym.Env):
    """Any spaces. It refuses an action outside its space, or of another dtype."""

    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert getattr(action, "dtype", None) == self.action_space.dtype  # None for a Tuple
        self.steps += 1
        return (
            self.observation_space.sample(),
            float(np.tanh(np.sum(action[0] if isinstance(action, tuple) else action))),
            self.steps == 8,
            False,
            {},
        )


class Scribbler(Counter):
    """Writes to its argument, and tallies things that are not all counts."""

    def __init__(self, start):
        super().__init__()
        self.place = start

    def step(self, action):
        self.place[0] += 1
        observation, _, terminated, truncated, _ = super().step(action)
        tally = {"bumps": 2, "return": 777, "why": "done"}
        return observation, self.place[0], terminated, truncated, {"tally": tally}


def sized(size=1):
    return Spaced(spaces.Box(-1, 1, (size,)), spaces.Discrete(2))


class Gauge(gym.Env):
    """Pays for echoing the first of two readings: 0 at best, and about −5 for ignoring it."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, unit=1.0, zero=0.0, pay=1.0):
        self.unit, self.zero, self.pay = unit, zero, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.read(), {}

    def step(self, action):
        self.steps += 1
        reward = -self.pay * float(action[0] - self.level[0]) ** 2
        return self.read(), reward, False, self.steps == 15, {}

    def read(self):
        self.level = self.np_random.uniform(-1, 1, 2)
        return self.zero + self.unit * self.level


class Launcher(Faulty):
    """Starts a server that detaches itself. `pids` gets a file for each."""

    def __init__(self, pids, fault="none"):
        super().__init__(fault)
        script = 'trap "" TERM; ' * (fault == "deaf") + 'sleep 600 & touch "$0/$!"'
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run(["sh", "-c", script, pids], start_new_session=True, **quiet)


def obeying():
    """For a pool's worker. A job is how many naps to take, or "die"."""

    def answer(job):
        if job == "die":
            os._exit(3)
        for _ in range(job):
            time.sleep(0.01)
        return os.getpid()

    return answer
