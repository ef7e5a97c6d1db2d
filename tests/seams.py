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


class Telling(fedrac.FedAvg):
    def loss_values(self, client, memory):
        return {"told": [self.scope.round, 10 * client]}


class Counting(fedrac.Loss):
    """Counts the rollouts that it has fitted, and learns differently as that grows."""

    def initial_state(self):
        return {"fits": 0}

    def next_state(self, batch):
        return {"fits": batch.state["fits"] + 1}

    def actor(self, batch):
        return super().actor(batch) + batch.state["fits"] * batch.new.entropy().mean()

    def critic(self, batch):
        return super().critic(batch) + (batch.network(batch.next_observations) ** 2).mean()

    def metrics(self, batch):
        return {
            "fits": batch.state["fits"],
            "told": batch.from_strategy["told"].sum(),
            "reward": batch.rewards,
            "advance": batch.next_observations - batch.observations,
            "terminated": batch.terminated.sum(),
            "truncated": batch.truncated.sum(),
        }


class Remembering(fedrac.Transform):
    """Sends half of what it has yet to send."""

    def change(self, change):
        owed = self.state.get(self.scope.network, 0) + change
        self.state[self.scope.network] = owed / 2
        return owed / 2

    def metrics(self, metrics):
        self.state["reports"] = self.state.get("reports", 0) + 1
        self.scope.log("reports", self.state["reports"])
        return metrics


def echo():
    return lambda observation: observation[:1]
