"""One-step environments whose best action is known."""

import gymnasium as gym
import numpy as np


class Lever(gym.Env):
    """The best action is `target`. Only one can be open at a time, as with a machine."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))
    is_open = False

    def __init__(self, target=0.0, broken=False):
        assert not Lever.is_open, "a second environment"
        self.target, self.broken, Lever.is_open = target, broken, True

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(5, 2, 1).astype(np.float32), {}

    def step(self, action):
        assert not self.broken, "it has jammed"
        return np.full(1, 5, np.float32), self.reward(float(action[0])), True, False, {}

    def reward(self, action):
        return self.np_random.normal(0, 0.01) - (action - self.target) ** 2

    def close(self):
        Lever.is_open = False


class Gamble(Lever):
    """Every action is worth 0, and only luck says otherwise."""

    def reward(self, action):
        return action * self.np_random.normal()
