"""Keep a study's finished runs as a small table, from which the manual's figures are drawn.

Usage: record.py STUDY_FOLDER NAME COMMIT. Rows join those that results/NAME.csv already has, so
a long study can be run in parts. COMMIT is the one that made the runs. A run that failed
has a row with no measures.
"""

import csv
import sys
from pathlib import Path
from statistics import fmean

from tables import HERE, read_rows

from fedrac.store.metrics import read_metrics

MEASURES = ("final", "area", "worst", "median", "failing")


def condensed(row, study, commit):
    settings = list(row)[list(row).index("arm") + 1 : list(row).index("seed")]
    mode = row["arm"] if row["arm"] in ("alone", "pooled") else ""
    kept = {"population": row["population"], "reference": mode}
    kept |= {name: row[name] for name in (*settings, "seed")}
    if row["status"] == "failed":
        return kept | {"commit": commit}
    metrics = list(read_metrics(study / row["folder"]))
    evaluated = [record for record in metrics if "eval_return" in record]
    kept |= {name: f"{float(row[name]):.6g}" for name in MEASURES if row.get(name)}
    kept |= {name: row[name] for name in ("steps", "bytes")}
    for name in ("kappa", "omega", "advantage_correlation"):
        values = [record[name] for record in metrics if record.get(name) is not None]
        kept[name] = f"{fmean(values):.4g}" if values else ""
    curve = " ".join(f"{record['eval_return']:.5g}" for record in evaluated)
    return kept | {"every": evaluated[0]["round"], "curve": curve, "commit": commit}


def identity(row):
    """The columns up to the seed say which run a row is."""
    names = list(row)
    return tuple(row[name] for name in names[: names.index("seed") + 1])


def main(study, name, commit):
    path = HERE / f"{name}.csv"
    finished = [row for row in read_rows(study / "summary.csv") if row["status"] != "unfinished"]
    rows = [
        *(read_rows(path) if path.exists() else []),
        *(condensed(r, study, commit) for r in finished),
    ]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, max(rows, key=len), lineterminator="\n")
        writer.writeheader()
        writer.writerows({identity(row): row for row in rows}.values())


main(Path(sys.argv[1]), *sys.argv[2:])
