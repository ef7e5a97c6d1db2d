"""An ordinary fedrac run, with its workers, checkpoints and logs.

Usage: fedrac_loop.py PRESET [KEY=VALUE]... Takes turns as timing.py describes.
"""

import json
import sys
import tempfile

import fedrac
from fedrac.config.sources import parse_assignments


def end_turn(record):
    print("round", json.dumps(record), flush=True)
    sys.stdin.readline()


with tempfile.TemporaryDirectory() as folder:
    fedrac.train(
        sys.argv[1],
        folder,
        settings=parse_assignments(sys.argv[2:]),
        callback=end_turn,
        progress=False,
    )
