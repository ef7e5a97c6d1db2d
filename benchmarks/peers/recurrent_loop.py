"""sb3-contrib's RecurrentPPO: six clients under FedAvg, doing the work of a round of fedrac's.

Usage: recurrent_loop.py ROUNDS. Takes turns as timing.py describes.
"""

import sys

import gymnasium as gym
import torch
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
    weights = {name: tensor.clone() for name, tensor in clients[0].policy.state_dict().items()}
    for _ in range(rounds):
        for client in clients:
            client.policy.load_state_dict(weights)
            client.learn(STEPS)
        trained = [client.policy.state_dict() for client in clients]
        weights = {name: torch.stack([own[name] for own in trained]).mean(0) for name in weights}
        print("round", flush=True)
        sys.stdin.readline()


main(int(sys.argv[1]))
