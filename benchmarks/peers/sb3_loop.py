"""Six Stable-Baselines3 PPO clients under FedAvg, on the work of one of fedrac's presets.

Usage: sb3_loop.py PRESET ROUNDS. Takes turns as timing.py describes.
"""

import sys

import gymnasium as gym
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

TASKS = {
    "mountain-cars": ("MountainCarContinuous-v0", [64, 64]),
    "hoppers": ("Hopper-v5", [200, 100, 50, 25]),
    "half-cheetahs": ("HalfCheetah-v5", [64, 64]),
}
CLIENTS, STEPS = 6, 2048


def make_client(env_id, hidden, seed):
    networks = {
        "net_arch": hidden,
        "activation_fn": torch.nn.ReLU,
        "optimizer_class": torch.optim.SGD,
    }
    return PPO(
        "MlpPolicy",
        VecNormalize(DummyVecEnv([lambda: gym.make(env_id)]), clip_obs=5),
        learning_rate=0.01,
        n_steps=STEPS,
        batch_size=128,
        n_epochs=10,
        policy_kwargs=networks,
        seed=seed,
        device="cpu",
    )


def main(preset, rounds):
    torch.set_num_threads(1)
    clients = [make_client(*TASKS[preset], seed) for seed in range(CLIENTS)]
    weights = {name: tensor.clone() for name, tensor in clients[0].policy.state_dict().items()}
    for _ in range(rounds):
        for client in clients:
            client.policy.load_state_dict(weights)
            client.learn(STEPS)
        trained = [client.policy.state_dict() for client in clients]
        weights = {name: torch.stack([own[name] for own in trained]).mean(0) for name in weights}
        print("round", flush=True)
        sys.stdin.readline()


main(sys.argv[1], int(sys.argv[2]))
