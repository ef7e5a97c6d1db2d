"""sb3-contrib's RecurrentPPO: six clients under FedAvg, doing the work of a round of fedrac's.

Usage: recurrent_loop.py ROUNDS. Takes turns as timing.py describes.
"""

import sys

import gymnasium as gym
import torch
from averaging import federate
from sb3_contrib import RecurrentPPO

CLIENTS, STEPS = 6, 1024
NETWORKS = {"lstm_hidden_size": 64, "net_arch": [64, 64], "activation_fn": torch.nn.ReLU}


def main(rounds):
    torch.set_num_threads(1)
    settings = {"n_steps": STEPS, "batch_size": 128, "n_epochs": 10, "policy_kwargs": NETWORKS}
    clients = [
        RecurrentPPO("MlpLstmPolicy", gym.make("Pendulum-v1"), seed=seed, device="cpu", **settings)
        for seed in range(CLIENTS)
    ]
    federate(clients, STEPS, rounds)


main(int(sys.argv[1]))
