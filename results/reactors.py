"""Train examples/reactors from new logs for each seed, and print results/reactors.csv.

Usage: python results/reactors.py FOLDER COMMIT
"""

import csv
import json
import subprocess
import sys
from itertools import chain
from pathlib import Path
from statistics import fmean

import fedrac

EXAMPLE = Path(__file__).parents[1] / "examples/reactors"
SEEDS = {"name": range(9600, 9605), "": range(9600, 9603)}  # by context. No luck follows them
EPISODES = 50


def measured(context: str, seed: int, folder: Path) -> dict:
    folder.mkdir(parents=True)
    subprocess.run([sys.executable, EXAMPLE / "reactors.py", folder / "logs"], check=True)
    settings = {"seed": seed, "logs.path": folder / "logs/{name}.csv"}
    settings["population.context"] = context.split()
    source = EXAMPLE / "reactors.toml"
    run = fedrac.train(source, folder / "run", settings=settings, workers=1, progress=False)
    result = fedrac.evaluate(run.folder, episodes=EPISODES, workers=1)
    comparison = result["comparisons"]["controller"]
    start, training, evaluation = max(
        json.loads((run.folder / "steps.json").read_text())["clients"].values(), key=sum
    )
    played = [record for record in run.metrics if record["train_return"] is not None]
    return {
        "context": context,
        "seed": seed,
        "policy": round(result["mean_return"], 3),
        "controller": round(result["references"]["controller"], 3),
        "low": round(comparison["interval"][0], 3),
        "high": round(comparison["interval"][1], 3),
        "verdict": comparison["verdict"],
        "overheated": round(result["overheated"], 4),
        "overheated_in_training": round(fmean(each["train_overheated"] for each in played), 4),
        "first_training_return": round(played[0]["train_return"], 3),
        "live_steps": start + training,
        "evaluation_steps": evaluation,
        "commit": sys.argv[2],
    }


if __name__ == "__main__":
    runs = [(context, seed) for context, seeds in SEEDS.items() for seed in seeds]
    rows = (measured(*run, Path(sys.argv[1], str(place))) for place, run in enumerate(runs))
    first = next(rows)
    writer = csv.DictWriter(sys.stdout, first, lineterminator="\n")
    writer.writeheader()
    writer.writerows(chain([first], rows))
