"""An ordinary fedrac run, with its workers, checkpoints and logs.

Usage: fedrac_loop.py SOURCE [KEY=VALUE]... Takes turns as timing.py describes.
A KEY is a setting, or `workers`.
"""

import json
import sys
import tempfile

import fedrac
from fedrac.config.sources import parse_assignments


def end_turn(record):
    print("round", json.dumps(record), flush=True)
    if not sys.stdin.readline():
        sys.exit()


settings = parse_assignments(sys.argv[2:])
workers = settings.pop("workers", None)
with tempfile.TemporaryDirectory() as folder:
    fedrac.train(
        sys.argv[1], folder, settings=settings, workers=workers, callback=end_turn, progress=False
    )
