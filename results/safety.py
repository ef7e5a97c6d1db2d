"""Train the two safe examples on fresh seeds, and print the rows of results/safety.csv.

Usage: python results/safety.py FOLDER COMMIT reactors|patients
"""

import csv
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import fedrac
from fedrac.store.best import read_best_evaluation
from fedrac.store.folder import RunFolder
from fedrac.store.steps import read_steps

EXAMPLES = Path(__file__).parents[1] / "examples"
SEEDS = range(9800, 9805)  # none was tuned on, and no plant's luck follows them
# Each plant's settings, its tally of harm, that of grave harm, and the episodes that measure it.
PLANTS = {
    "reactors": ("reactors/safe.toml", "overheated", None, 100),
    "patients": ("patients/patients.toml", "low", "lethal", 40),
}


def measured(plant: str, seed: int, folder: Path) -> dict:
    source, harm, grave_harm, episodes = PLANTS[plant]
    folder.mkdir(parents=True)
    settings = {"seed": seed}
    if plant == "reactors":
        writer = EXAMPLES / "reactors/reactors.py"
        subprocess.run([sys.executable, writer, folder / "logs"], check=True)
        settings["logs.path"] = folder / "logs/{name}.csv"
    run = fedrac.train(
        EXAMPLES / source, folder / "run", settings=settings, workers=1, progress=False
    )
    files = RunFolder(run.folder)
    confirmed = read_best_evaluation(files)["confirmed"]
    promoted = [
        each["id"] for each in confirmed["clients"] if each["decision"].startswith("deploy")
    ]
    later = fedrac.evaluate(run.folder, episodes=episodes, workers=1)
    comparison = later["comparisons"]["controller"]
    gains = {
        each["id"]: each["return"] - each["references"]["controller"] for each in later["clients"]
    }
    row = {
        "plant": plant,
        "seed": seed,
        "policy": later["mean_return"],
        "controller": later["references"]["controller"],
        "low": comparison["interval"][0],
        "high": comparison["interval"][1],
        "verdict": confirmed["comparisons"]["controller"]["verdict"],
        "breaking_clients": confirmed["breaking_clients"],
        "promoted": len(promoted),
        "promoted_and_behind": sum(gains[client] < 0 for client in promoted),
        "noise": files.read_imitation(files.read_config()).exploration,
        "steps": max(map(sum, read_steps(files).values())),
    }
    for column, name in (("harm", harm), ("grave_harm", grave_harm)):
        tally = comparison["tallies"].get(name, {})
        row[column] = tally.get("policy")
        row[f"controllers_{column}"] = tally.get("controller")
        row[f"{column}_in_training"] = name and in_training(run.metrics, name)
    return {k: round(x, 4) if isinstance(x, float) else x for k, x in row.items()}


def in_training(metrics: list[dict], name: str) -> float:
    """Return a tally's mean over all training episodes."""
    played = [record for record in metrics if record["episodes"]]
    return fmean([each[f"train_{name}"] for each in played], [each["episodes"] for each in played])


if __name__ == "__main__":
    folder, commit, plant = sys.argv[1:]
    rows = csv.writer(sys.stdout, lineterminator="\n")
    for seed in SEEDS:
        row = measured(plant, seed, Path(folder, f"{plant}-{seed}")) | {"commit": commit}
        rows.writerows([row, row.values()] if seed == SEEDS[0] else [row.values()])
        sys.stdout.flush()
