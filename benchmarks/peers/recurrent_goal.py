"""Train one RecurrentPPO of sb3-contrib's on a task of POPGym's, and print what it then earns.

Usage: recurrent_goal.py TASK STEPS SEED, as in RepeatFirstEasy. It has eight copies,
64 units of memory as fedrac has, and minibatches of 256. All else is the library's default.
"""

import sys

import popgym.envs
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

EPISODES = 100


def main(task, steps, seed):
    torch.set_num_threads(1)
    training, testing = (make_vec_env(getattr(popgym.envs, task), 8) for _ in range(2))
    networks = {"lstm_hidden_size": 64, "net_arch": [64], "activation_fn": torch.nn.ReLU}
    model = RecurrentPPO(
        "MlpLstmPolicy", training, batch_size=256, policy_kwargs=networks, seed=seed, device="cpu"
    )
    model.learn(steps)
    mean, _ = evaluate_policy(model, testing, EPISODES)
    print(f"{task},{model.num_timesteps},{seed},{mean:.3f}")


main(sys.argv[1], *map(int, sys.argv[2:]))
