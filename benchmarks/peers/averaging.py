"""FedAvg over Stable-Baselines3's learners, taking turns as timing.py describes."""

import sys

import torch


def federate(clients, steps, rounds):
    weights = {name: tensor.clone() for name, tensor in clients[0].policy.state_dict().items()}
    for _ in range(rounds):
        for client in clients:
            client.policy.load_state_dict(weights)
            client.learn(steps)
        trained = [client.policy.state_dict() for client in clients]
        weights = {name: torch.stack([own[name] for own in trained]).mean(0) for name in weights}
        print("round", flush=True)
        sys.stdin.readline()
