"""Environments with action masks, which fail on an illegal action."""

import gymnasium as gym
import numpy as np

TAXI = next(name for name in gym.registry if name.startswith("Taxi-"))


class Strict(gym.Wrapper):
    def step(self, action):
        assert self.unwrapped.action_mask(self.unwrapped.s)[action], "illegal"
        return self.env.step(action)


def strict_taxi(render_mode=None):
    return Strict(gym.make(TAXI, render_mode=render_mode))


def last_legal():
    return lambda observation, mask: mask.nonzero()[0][-1]


class Doors(gym.Env):
    """Two rows of doors, of which `open` in each are open at random. A higher door pays more."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.MultiDiscrete([3, 4], start=[10, 0])

    def __init__(self, open=2, style="info", fixed=None):
        self.open, self.style, self.fixed = open, style, fixed
        if style == "method":
            self.action_masks = lambda: np.concatenate(self.rows)
        if style == "both":  # each tells of one row
            self.action_masks = lambda: [*self.rows[0], 1, 1, 1, 1]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        info = self._shuffle()
        if self.style == "steps":
            self.rows, info = [np.ones(3), np.ones(4)], {}
        return np.zeros(1, np.float32), info

    def step(self, action):
        doors = action - self.action_space.start
        assert all(row[door] for row, door in zip(self.rows, doors, strict=True)), "illegal"
        self.age += 1
        info = {"action_mask": np.zeros(7)} if self.age == 4 else self._shuffle()
        return np.zeros(1, np.float32), float(doors.sum()), self.age == 4, False, info

    def _shuffle(self):
        self.rows = [self.np_random.permutation(size) < self.open for size in (3, 4)]
        masks = {"info": np.concatenate(self.rows), "parts": tuple(self.rows), "method": None}
        masks |= {"both": [1, 1, 1, *self.rows[1]], "steps": masks["info"]}
        return {"action_mask": masks[self.style] if self.fixed is None else self.fixed}
