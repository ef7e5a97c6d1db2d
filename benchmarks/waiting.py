"""A simulator that is elsewhere, as far as this process can tell."""

import time

import gymnasium as gym


class Waiting(gym.Wrapper):
    def __init__(self, g=10.0, seconds=0.005):
        super().__init__(gym.make("Pendulum-v1", g=g))
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)
