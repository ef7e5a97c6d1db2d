"""SAC's gradient steps alone, with the drawing and scaling of their minibatches, on Half Cheetah.

Usage: sac_loop.py ROUNDS. A round is 400 updates, and takes turns as timing.py describes.
"""

import sys

import gymnasium as gym
import numpy as np

from fedrac import Config
from fedrac.core.moments import Statistics
from fedrac.core.runtime import prepare_process
from fedrac.learners.protocol import ClientRound, Exchange, Raw, Steering
from fedrac.learners.registry import learner_for, policy_of
from fedrac.rollouts.gym_simulator import GymSimulator

STEPS = 2000

prepare_process()
config = Config(federation={"learner": "sac"}, sac={"steps": STEPS})
simulator = GymSimulator(gym.make("HalfCheetah-v5"), timeout=60)
learner = learner_for(config, simulator.spaces)
rng = np.random.default_rng(0)
weights = learner.initial_weights(rng)
statistics = Statistics.empty(simulator.spaces.observation_size)
policy = policy_of(config, simulator.spaces, weights["actor"], statistics, 0)
rollout = simulator.collect(policy, policy.noise(rng, STEPS), seed=0)
raw = Raw(rollout, policy.normalise, statistics.returns)
for number in range(1, int(sys.argv[1]) + 1):
    update = learner.begin_update(ClientRound(0, number, 0, weights, rollout, raw=raw))
    weights = {n: update.fit(n, w, weights, Steering(), Exchange())[0] for n, w in weights.items()}
    print("round", flush=True)
    input()
