"""SAC's gradient steps in Stable-Baselines3 or SBX, at the sizes of fedrac's, on Half Cheetah.

Usage: sac_loop.py sb3|sbx ROUNDS. A round is 400 updates, and takes turns as timing.py describes.
SBX can fit its actor in every other update, as fedrac does. Stable-Baselines3 cannot.
"""

import sys

import gymnasium as gym
import torch

library, rounds = sys.argv[1:]
torch.set_num_threads(1)
settings = {"learning_starts": 2000, "batch_size": 64, "policy_kwargs": {"net_arch": [64, 64]}}
if library == "sbx":
    import jax
    from sbx import SAC

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    settings["policy_delay"] = 2
else:
    from stable_baselines3 import SAC

model = SAC("MlpPolicy", gym.make("HalfCheetah-v5"), device="cpu", **settings).learn(2000)
for _ in range(int(rounds)):
    model.train(gradient_steps=400, batch_size=64)
    print("round", flush=True)
    input()
