"""Run a long study one seed at a time, and record each. Seeds that are recorded are skipped.

Usage: run_in_parts.py NAME FOLDER COMMIT, with fedrac installed from COMMIT. It uses one core, and
can be stopped at any time, or go on elsewhere from results/NAME.csv alone.
"""

import subprocess
import sys
from pathlib import Path

from tables import HERE, read_rows

import fedrac
from fedrac.study.spec import read_spec

name, folder, commit = sys.argv[1:]
table = HERE / f"{name}.csv"
spec = read_spec(name)
first = spec.config({}).seed
recorded = {int(row["seed"]) for row in read_rows(table)} if table.exists() else set()
for seed in range(first, first + spec.design.seeds):
    if seed not in recorded:
        part = Path(folder, str(seed))
        fedrac.run_study(name, part, settings={"study.seeds": [seed]}, workers=1)
        subprocess.run([sys.executable, HERE / "record.py", part, name, commit], check=True)
