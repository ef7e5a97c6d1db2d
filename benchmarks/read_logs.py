"""Time the reading of long logs, and measure its memory. Each is read in a process of its own.

Usage: read_logs.py FOLDER    It writes about 1 GB there.
"""

import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from fedrac import Config
from fedrac.logs.reading import read_log
from fedrac.rollouts.describe import describe

NAMES = {"observation": ["a", "b", "c"], "action": ["u"], "reward": "r", "time": "stamp"}
WRITERS = {".csv": pyarrow.csv.write_csv, ".parquet": pyarrow.parquet.write_table}


def write(path, rows):
    rng = np.random.default_rng(0)
    columns = {name: rng.uniform(-1, 1, rows).round(5) for name in "abcur"}
    stamps = np.datetime64("2026-01-01T00:00:00") + 5 * np.arange(rows)
    WRITERS[path.suffix](pa.table({"stamp": stamps} | columns), path)


def read(path):
    """Return the seconds that it takes, and the process's peak memory in GB."""
    spaces = describe(gym.make("Pendulum-v1"))
    started = perf_counter()
    read_log(Config(logs=NAMES | {"path": path}), 0, {}, spaces)
    return perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


if __name__ == "__main__":
    print("| File | Rows | Time | Peak memory |\n| --- | --- | --- | --- |")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as apart:
        for suffix in WRITERS:
            for rows in (1_000_000, 10_000_000):
                path = Path(sys.argv[1], f"{rows}{suffix}")
                apart.submit(write, path, rows).result()
                seconds, gigabytes = apart.submit(read, path).result()
                print(f"| {suffix} | {rows:,} | {seconds:.1f} s | {gigabytes:.2f} GB |", flush=True)
