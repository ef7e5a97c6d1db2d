"""Train examples/reactors from new logs for each seed, and print results/reactors.csv.

Usage: python results/reactors.py FOLDER COMMIT
"""

import csv
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import fedrac

EXAMPLE = Path(__file__).parents[1] / "examples/reactors"
SEEDS = range(9600, 9605)  # the reactors' luck follows no seed
EPISODES = 50


def measured(seed: int, folder: Path) -> dict:
    folder.mkdir(parents=True)
    subprocess.run([sys.executable, EXAMPLE / "reactors.py", folder / "logs"], check=True)
    settings = {"seed": seed, "logs.path": folder / "logs/{name}.csv"}
    source = EXAMPLE / "reactors.toml"
    run = fedrac.train(source, folder / "run", settings=settings, workers=1, progress=False)
    result = fedrac.evaluate(run.folder, episodes=EPISODES, workers=1)
    comparison = result["comparisons"]["controller"]
    start, training, evaluation = max(
        json.loads((run.folder / "steps.json").read_text())["clients"].values(), key=sum
    )
    played = [record for record in run.metrics if record["train_return"] is not None]
    return {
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
    writer = None
    for seed in SEEDS:
        row = measured(seed, Path(sys.argv[1], str(seed)))
        if not writer:
            writer = csv.DictWriter(sys.stdout, row, lineterminator="\n")
            writer.writeheader()
        writer.writerow(row)
        sys.stdout.flush()
