"""Train six clients to a target, of which one is ten times slower, and print slow-clients.csv.

Usage: python results/slow_clients.py FOLDER COMMIT

The slow client is the heaviest. A fleet that waits for it learns what an even fleet does, so that
one's time is the waiting fleet's number of rounds.
"""

import csv
import json
import sys
from itertools import product
from pathlib import Path

import fedrac

SEEDS = range(9950, 9958)
TASKS = {
    "Pendulums": {
        "population.env": "Pendulum-v1",
        "population.vary.g": {"evenly_spaced": [6.0, 14.0]},
        "evaluation.episodes": 10,
        "evaluation.target": -220,
    },
    "Half Cheetahs": {
        "population.env": "heavier:cheetah",
        "population.vary.mass": {"evenly_spaced": [0.7, 1.3]},
        "evaluation.episodes": 1,
        "evaluation.target": 2000,
    },
}
FLEET = {
    "import_path": Path(__file__).parents[1] / "benchmarks",
    "population.clients": 6,
    "population.speeds": [1, 1, 1, 1, 1, 0.1],
    "evaluation.every": 5,
    "evaluation.references": [],
}


def measured(task: str, staleness: int, seed: int, folder: Path) -> dict:
    settings = FLEET | TASKS[task] | {"federation.staleness": staleness, "seed": seed}
    run = fedrac.train(fedrac.Config(), folder, settings=settings, workers=1, progress=False)
    last = run.metrics[-1]
    fresh = json.loads((run.folder / "best.json").read_text())["confirmed"]
    return {
        "task": task,
        "staleness": staleness,
        "seed": seed,
        "reached": last["eval_return"] >= settings["evaluation.target"],
        "rounds": last["round"],
        "time": last["simulated_time"],
        "mean_return": round(fresh["mean_return"], 1),
        "slow_return": round(fresh["clients"][-1]["return"], 1),
        "commit": sys.argv[2],
    }


if __name__ == "__main__":
    runs = product(TASKS, (0, 20), SEEDS)
    rows = [measured(*run, Path(sys.argv[1], str(place))) for place, run in enumerate(runs)]
    writer = csv.DictWriter(sys.stdout, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
