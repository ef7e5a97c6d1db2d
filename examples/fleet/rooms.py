"""A room with a heater, for one winter's day in steps of 15 minutes."""

import gymnasium as gym
import numpy as np

STEPS_A_DAY = 96
COMFORT = 21.0  # °C


class Room(gym.Env):
    """Hold the room at 21 °C for as little energy as possible. The action is the heater's dial."""

    observation_space = gym.spaces.Box(-50, 60, (3,))  # inside, its last change, outside
    action_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, heater_kw=4.0, loss_kw_per_degree=0.1, mean_outside=3.0):
        self.heater_kw = heater_kw
        self.loss = loss_kw_per_degree
        self.mean_outside = mean_outside

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.inside = 0, self.np_random.uniform(14, 24)
        return self.observe(change=0), {}

    def step(self, action):
        heat = self.heater_kw * float(action[0])
        change = 0.4 * (heat - self.loss * (self.inside - self.outside()))
        self.inside += change
        self.time += 1
        reward = -abs(self.inside - COMFORT) - 0.05 * heat
        return self.observe(change), reward, False, self.time == STEPS_A_DAY, {}

    def outside(self):
        return self.mean_outside - 4 * np.cos(2 * np.pi * self.time / STEPS_A_DAY)

    def observe(self, change):
        return np.array([self.inside, change, self.outside()], np.float32)
