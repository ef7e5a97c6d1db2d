"""Logs of the small tanks, and settings that describe them."""

import csv
from typing import ClassVar

from tanks import Tank

COLUMNS = {"logs.observation": ["level"], "logs.action": ["valve"], "logs.reward": "pay"}
COLUMNS |= {"logs.episode": "batch"}


def write_log(path, env, act, episodes=40):
    with path.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["batch", "level", "valve", "pay"])
        for batch in range(episodes):
            level, _ = env.reset(seed=batch)
            ended = False
            while not ended:
                action = act(level)
                after, pay, _, ended, _ = env.step(action)
                rows.writerow([batch, *level, *getattr(action, "flat", [action]), pay])
                level = after
            rows.writerow([batch, *level, "", ""])
    return COLUMNS | {"logs.path": str(path)}


def pay(observation, action, next_observation):
    return -((action[0] - 5 - 2 * observation[0]) ** 2)


class Untouchable(Tank):
    def reset(self, **arguments):
        raise AssertionError("no live episode may begin")


class Counted(Tank):
    taken: ClassVar = {}

    def step(self, action):
        self.taken[self.gain] = self.taken.get(self.gain, 0) + 1
        return super().step(action)
