"""Six Stable-Baselines3 PPO clients under FedAvg, on Pendulum or the work of a preset of fedrac's.

Usage: sb3_loop.py TASK ROUNDS [COPIES]. Takes turns as timing.py describes. A client's 2,048 steps
are shared among COPIES environments.
"""

import sys

import gymnasium as gym
import torch
from averaging import federate
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

SGD, ADAM = (torch.optim.SGD, 0.01), (torch.optim.Adam, 0.001)
TASKS = {
    "mountain-cars": ("MountainCarContinuous-v0", [64, 64], *SGD),
    "hoppers": ("Hopper-v5", [200, 100, 50, 25], *SGD),
    "half-cheetahs": ("HalfCheetah-v5", [64, 64], *SGD),
    "pendulum": ("Pendulum-v1", [64, 64], *ADAM),
}
CLIENTS, STEPS = 6, 2048


def make_client(env_id, hidden, optimizer, rate, copies, seed):
    networks = {
        "net_arch": hidden,
        "activation_fn": torch.nn.ReLU,
        "optimizer_class": optimizer,
    }
    return PPO(
        "MlpPolicy",
        VecNormalize(DummyVecEnv([lambda: gym.make(env_id)] * copies), clip_obs=5),
        learning_rate=rate,
        n_steps=STEPS // copies,
        batch_size=128,
        n_epochs=10,
        policy_kwargs=networks,
        seed=seed,
        device="cpu",
    )


def main(task, rounds, copies=1):
    torch.set_num_threads(1)
    # SB3 gives a client's copies consecutive seeds.
    clients = [make_client(*TASKS[task], copies, client * copies) for client in range(CLIENTS)]
    federate(clients, STEPS, rounds)


main(sys.argv[1], *map(int, sys.argv[2:]))
