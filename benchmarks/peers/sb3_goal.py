"""One ordinary Stable-Baselines3 PPO, with RL Baselines3 Zoo's tuned settings, to time a result.

Usage: sb3_goal.py pendulum|half-cheetah SEED. Takes turns as timing.py describes. A round
is 12,288 steps, their updates and an evaluation. It ends with its input.
"""

import json
import sys
from time import perf_counter

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

ROUND = 12_288
EVALUATION_SEED = 1_000_000

# From the Zoo's hyperparams/ppo.yml, less what is SB3's default.
PENDULUM = {
    "n_steps": 1024,
    "gamma": 0.9,
    "learning_rate": 1e-3,
    "use_sde": True,
    "sde_sample_freq": 4,
}
HALF_CHEETAH = {
    "n_steps": 512,
    "n_epochs": 20,
    "gamma": 0.98,
    "gae_lambda": 0.92,
    "learning_rate": 2.0633e-5,
    "clip_range": 0.1,
    "ent_coef": 0.000401762,
    "vf_coef": 0.58096,
    "max_grad_norm": 0.8,
    "policy_kwargs": {
        "net_arch": [256, 256],
        "activation_fn": torch.nn.ReLU,
        "log_std_init": -2,
        "ortho_init": False,
    },
}


def pendulum(seed):
    """The learner, and an environment with a copy for each episode of an evaluation."""
    training, testing = (make_vec_env("Pendulum-v1", copies) for copies in (4, 10))
    return PPO("MlpPolicy", training, seed=seed, device="cpu", **PENDULUM), testing


def half_cheetah(seed):
    training, testing = (make_vec_env("HalfCheetah-v5", copies) for copies in (1, 3))
    training = VecNormalize(training, gamma=HALF_CHEETAH["gamma"])
    testing = VecNormalize(testing, training=False, norm_reward=False)
    return PPO("MlpPolicy", training, seed=seed, device="cpu", **HALF_CHEETAH), testing


def evaluate(model, testing):
    if isinstance(testing, VecNormalize):
        sync_envs_normalization(model.env, testing)
    testing.seed(EVALUATION_SEED)
    mean, _ = evaluate_policy(model, testing, testing.num_envs, deterministic=True)
    return float(mean)


def main(task, seed):
    torch.set_num_threads(1)
    model, testing = {"pendulum": pendulum, "half-cheetah": half_cheetah}[task](seed)
    while True:
        model.learn(ROUND, reset_num_timesteps=False)
        started = perf_counter()
        record = {"eval_return": evaluate(model, testing), "steps": model.num_timesteps}
        print("round", json.dumps(record | {"eval_seconds": perf_counter() - started}), flush=True)
        if not sys.stdin.readline():
            return


main(sys.argv[1], int(sys.argv[2]))
