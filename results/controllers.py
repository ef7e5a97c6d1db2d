"""Measure the two examples of docs/controllers.md, and print results/controllers.csv.

Usage: python results/controllers.py FOLDER    It needs both simulators installed.
"""

import csv
import sys
from contextlib import closing
from pathlib import Path
from statistics import fmean

import numpy as np

import fedrac
from fedrac.core.seeds import reset_seed
from fedrac.rollouts.controlled import open_controlled
from fedrac.runs.resolve import reopen
from fedrac.runs.trained import policy_for
from fedrac.store.folder import RunFolder

EXAMPLES = Path(__file__).parents[1] / "examples"
SEEDS = (301, 302, 303)  # none was used while the method was developed
EPISODES = 10


def rule_in_round(folder: Path, record: dict) -> float:
    """What the controller earns on the very episodes that the round trained on."""
    config, clients = reopen(RunFolder(folder), {})
    ignored, noise, totals = policy_for(folder, 0), np.zeros((config.ppo.steps // 2, 1)), []
    for client in record["clients"]:
        with closing(open_controlled(config, client, clients[client])) as simulator:
            simulator.seeds_every_reset = True
            seed = reset_seed(config.seed, "rollout", record["round"], client)
            totals += [each.total for each in simulator.collect(ignored, noise, seed).episodes]
    return fmean(totals)


def measured(name: str, seed: int, folder: Path) -> dict:
    source = EXAMPLES / name / f"{name}.toml"
    if folder.exists():
        run = fedrac.resume(folder, workers=1, progress=False)
    else:
        run = fedrac.train(source, folder, seed=seed, workers=1, progress=False)
    others = {"population.seed": seed, "evaluation.references": ["controller"]}
    new = fedrac.evaluate(folder, episodes=EPISODES, settings=others, workers=1)
    rounds = [(r["train_return"], rule_in_round(folder, r), r["round"]) for r in run.metrics]
    own, rule, number = min(rounds, key=lambda each: (each[0] - each[1]) / abs(each[1]))
    low, high = new["comparisons"]["controller"]["interval"]
    return {
        "example": name,
        "seed": seed,
        "policy": new["mean_return"],
        "rule": new["references"]["controller"],
        "low": low,
        "high": high,
        "clients": len(new["clients"]),
        "ahead": sum(c["return"] > c["references"]["controller"] for c in new["clients"]),
        "lowest_round": number,
        "lowest_return": own,
        "rule_in_that_round": rule,
    }


if __name__ == "__main__":
    rows = [
        measured(name, seed, Path(sys.argv[1], f"{name}-{seed}"))
        for name in ("motors", "batteries")
        for seed in SEEDS
    ]
    writer = csv.DictWriter(sys.stdout, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
