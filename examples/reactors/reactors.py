"""Stirred reactors, their PID controller, and a day of its logs.

The equations and constants are those of the `cstr` in pcgym (Bloor et al., 2024). Running this
file with a folder's name writes a log there for each reactor of fleet.csv.
"""

import csv
import math
import sys
from datetime import datetime, timedelta
from pathlib import Path

import gymnasium as gym
import numpy as np

STEP_SECONDS = 26
STEPS = 60
SUBSTEPS = 20
TOO_HOT = 332.0
WARM = 330.0  # from here on a step has a cost, so that learning need not wait for an accident
SENSOR_NOISE = 0.001  # of a reading


class Reactor(gym.Env):
    """Hold the concentration at a set point, with the coolant's temperature.

    As on a real plant, no seed brings an episode back.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Box(290, 306, (1,))

    def __init__(self, heat_transfer=50_000.0, activity=1.0):
        self.heat_transfer = heat_transfer
        self.activity = activity
        self.luck = np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        self.concentration = 0.88
        self.temperature = 322.0
        self.age = 0
        self.hottest = self.temperature
        self.travel = 0.0
        self.coolant = None
        return self._observe(), {}

    def step(self, action):
        coolant = float(action[0])
        self.travel += abs(coolant - (self.coolant or coolant))
        self.coolant = coolant
        for _ in range(SUBSTEPS):
            self._react(STEP_SECONDS / 60 / SUBSTEPS)
        self.hottest = max(self.hottest, self.temperature)
        self.age += 1
        observation = self._observe()
        reward = -1000 * (self.concentration - self.set_point) ** 2
        tally = {"overheated": self.hottest > TOO_HOT, "travel": self.travel}
        near_miss = min(max(self.temperature - WARM, 0) / (TOO_HOT - WARM), 1)
        info = {"tally": tally, "cost": {"overheated": near_miss}}
        return observation, reward, False, self.age == STEPS, info

    def _react(self, minutes):
        """Move on by the midpoint rule. The reaction is solved exactly, so a runaway is stable."""
        _, halfway = self._after(minutes / 2, self.temperature)
        self.concentration, self.temperature = self._after(minutes, halfway)

    def _after(self, minutes, temperature):
        rate = self.activity * 7.2e10 * math.exp(-8750 / temperature)
        settled = 1 / (1 + rate)
        change = (settled - self.concentration) * -math.expm1(-(1 + rate) * minutes)
        reacted = (minutes - change) * rate / (1 + rate)
        cooling = self.heat_transfer * (self.coolant - temperature) / 23_900
        warming = (350 - temperature + cooling) * minutes + 50_000 / 239 * reacted
        return self.concentration + change, self.temperature + warming

    def _observe(self):
        if self.age % 20 == 0:
            self.set_point = self.luck.uniform(0.85, 0.90)
        errors = self.luck.normal(1, SENSOR_NOISE, 2)
        readings = errors * [self.concentration, self.temperature]
        return np.array([*readings, self.set_point], np.float32)


class PID:
    def __init__(self):
        self.integral = 0.0
        self.last = None

    def act(self, observation):
        concentration, _, set_point = observation
        error = concentration - set_point
        self.integral = min(max(self.integral + error, -0.25), 0.25)
        change = concentration - (self.last or concentration)
        self.last = concentration
        return [298 + 130 * error + 25 * self.integral + 60 * change]


def running_hot():
    """The guard: near the limit, only the PID acts."""
    return lambda observation: observation[1] > WARM


def reward(observation, action, next_observation):
    return -1000 * (next_observation[0] - next_observation[2]) ** 2


def write_log(path, reactor):
    """Write a day under the PID, as a historian would."""
    now = datetime(2026, 3, 2)
    with path.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["stamp", "batch", "concentration", "temperature", "set point", "coolant"])
        for batch in range(86_400 // (STEP_SECONDS * (STEPS + 1))):
            controller = PID()
            observation, _ = reactor.reset()
            for _ in range(STEPS + 1):
                action = np.clip(controller.act(observation), 290, 306)
                rows.writerow([now, batch, *observation, *action])
                observation, *_ = reactor.step(action)
                now += timedelta(seconds=STEP_SECONDS)


def write_logs(folder):
    folder.mkdir(exist_ok=True)
    with Path(__file__).with_name("fleet.csv").open() as file:
        for row in csv.DictReader(file):
            reactor = Reactor(float(row["heat_transfer"]), float(row["activity"]))
            write_log(folder / f"{row['name']}.csv", reactor)


if __name__ == "__main__":
    write_logs(Path(sys.argv[1]))
