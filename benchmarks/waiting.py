"""A simulator that is elsewhere, as far as this process can tell."""

import time

import gymnasium as gym


class Waiting(gym.Wrapper):
    def __init__(self, g=10.0):
        super().__init__(gym.make("Pendulum-v1", g=g))

    def step(self, action):
        time.sleep(0.005)
        return super().step(action)
