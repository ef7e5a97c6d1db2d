"""Tiny tasks whose best actions are known."""

import gymnasium as gym


class Dial(gym.Env):
    """Eight steps. It wants the action −0.7 or 0.7, and its observations do not show which."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, side="left", motor=None):
        self.wanted = -0.7 if side == "left" else 0.7

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.uniform(-1, 1, 1), {}

    def step(self, action):
        self.steps += 1
        reward = -((action[0] - self.wanted) ** 2)
        return self.np_random.uniform(-1, 1, 1), reward, self.steps == 8, False, {}
