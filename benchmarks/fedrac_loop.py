"""An ordinary fedrac run, with its workers, checkpoints and logs.

Usage: fedrac_loop.py PRESET [KEY=VALUE]... Prints each round's metrics as it ends.
"""

import json
import sys
import tempfile

import fedrac
from fedrac.config.sources import parse_assignments

with tempfile.TemporaryDirectory() as folder:
    fedrac.train(
        sys.argv[1],
        folder,
        settings=parse_assignments(sys.argv[2:]),
        callback=lambda record: print("round", json.dumps(record), flush=True),
        progress=False,
    )
