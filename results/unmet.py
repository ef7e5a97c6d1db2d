"""Score the last policies of the study fleet-cars on 60 other cars, as results/unmet-cars.csv.

Usage: unmet.py STUDY_FOLDER COMMIT
"""

import csv
import sys
from pathlib import Path

from tables import HERE, read_rows

import fedrac

OTHER_CARS = {"population.seed": 1, "evaluation.references": []}

study, commit = Path(sys.argv[1]), sys.argv[2]
path = HERE / "unmet-cars.csv"
rows = {(row["name"], row["seed"]): list(row.values()) for row in read_rows(path)}
for row in read_rows(study / "summary.csv"):
    if row["name"] in ("default", "context", "memory"):
        found = fedrac.evaluate(study / row["folder"], last=True, settings=OTHER_CARS, workers=1)
        returns = (f"{found[name]:.6g}" for name in ("mean_return", "worst_return"))
        rows[row["name"], row["seed"]] = [row["name"], row["seed"], *returns, commit]
with path.open("w", newline="") as file:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerows([["name", "seed", "final", "worst", "commit"], *rows.values()])
