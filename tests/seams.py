"""Runs of the two toys, on tasks that need them, with a coordinator that can kill itself."""

import os
import signal

import gymnasium as gym
import numpy as np
from helpers import SMALL, TESTS, flags, small_on

import fedrac


class Cue(gym.Env):
    """Shows −1 or 1 once, and three steps later pays 1 for an action with that sign."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.steps += 1
        ended = self.steps == 4
        return np.zeros(1, np.float32), float(ended and action == self.cue), False, ended, {}


class Mortal(fedrac.FedAvg):
    """Dies in round $DIES_IN, when the clients have done their work and nothing is committed."""

    def aggregate(self, weights, updates, memory):
        if os.environ.get("DIES_IN") == str(self.scope.round):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().aggregate(weights, updates, memory)


TOYS = {
    "network": ("seams:Cue", "network.module", "toy_network:Elman"),
    "learner": ("tanks:Tank", "federation.learner", "toy_learner:Replaying"),
}
FLEET = {
    "population.clients": 3,
    "federation.clients_per_round": 2,
    "federation.rounds": 5,
    "evaluation.references": [],
    "federation.strategy": "seams:Mortal",
}


def toy(name, settings=None):
    env, key, code = TOYS[name]
    return small_on(env, FLEET | {key: code} | (settings or {}))


def toy_arguments(name, folder, settings=None):
    """Return what follows `fedrac train` or `fedrac serve` for the run of `toy`."""
    env, key, code = TOYS[name]
    (file := folder / "toy.toml").write_text(f'import_path = "{TESTS}"')
    return [file, *flags(SMALL | FLEET | {"population.env": env, key: code} | (settings or {}))]
