"""Imitate the motors' PI controller with and without memory, and print results/imitation.csv.

Usage: python results/imitation.py FOLDER    It needs gym-electric-motor installed.
"""

import sys
from pathlib import Path

import fedrac
from fedrac.store.checkpoint import load_checkpoint

MOTORS = Path(__file__).parents[1] / "examples/motors/motors.toml"
RUNS = ((64, 301), (64, 302), (64, 303), (0, 301))  # the memory, and the seed
UNTRAINED = {"ppo.learning_rate": 0, "evaluation.every": 0}  # the round leaves the imitation as is

print("memory,seed,explained,imitation,controller")
for memory, seed in RUNS:
    folder = Path(sys.argv[1], f"{memory}-{seed}")
    settings = {"network.memory": memory} | UNTRAINED
    fedrac.train(MOTORS, folder, rounds=1, seed=seed, settings=settings, workers=1, progress=False)
    found = load_checkpoint(folder / "checkpoint.safetensors").imitation
    scored = fedrac.evaluate(folder, episodes=5, workers=1)  # both on the same episodes
    returns = f"{scored['mean_return']:.4f},{scored['references']['controller']:.4f}"
    print(f"{memory},{seed},{1 - found.error:.4f},{returns}", flush=True)
