"""Print how far the KL is from its target. Usage: kl.py FOLDER..., each a part of trial-cars."""

import sys
from pathlib import Path

import numpy as np
from tables import grouped, read_rows

from fedrac.store.metrics import read_metrics

TARGET = 0.001
SPANS = {"rounds 1 to 3": slice(3), "round 30": slice(29, 30), "round 100": slice(99, 100)}

runs = [
    row | {"kl": [record["kl"] for record in read_metrics(folder / row["folder"])]}
    for folder in map(Path, sys.argv[1:])
    for row in read_rows(folder / "summary.csv")
]
for (population,), rows in grouped(runs, "population").items():
    multiples = np.array([row["kl"] for row in rows]) / TARGET
    medians = (f"{np.median(multiples[:, span]):.1f} in {name}" for name, span in SPANS.items())
    print(f"{population}, {len(rows)} runs: the median is the target times {', '.join(medians)}")
