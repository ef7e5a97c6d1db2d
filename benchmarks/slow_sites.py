"""Time whole runs of six real sites at the defaults, of which one may be ten times slower.

Usage: slow_sites.py. Each site is a pendulum whose steps wait, and the slow one is the heaviest.
"""

import contextlib
import io
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fedrac.config import Config
from fedrac.runs.serve import serve
from fedrac.sites.roster import invitation_file, is_served
from fedrac.sites.status import read_status

GRAVITIES = (6.0, 7.6, 9.2, 10.8, 12.4, 14.0)
STEP_SECONDS = 0.002
ROUNDS = 60
FLEETS = {"even": (1, 0), "one slow, with staleness": (10, 20)}  # its slowness, and the staleness


def join(folder, site, seconds):
    own = [f"--kwarg=g={GRAVITIES[site]}", f"--kwarg=seconds={seconds}"]
    places = [f"--folder={folder}-{site}", f"--out={folder}-{site}.safetensors"]
    command = ["fedrac", "join", invitation_file(folder, site), "--env=waiting:Waiting"]
    return subprocess.Popen(
        [sys.executable, "-m", *command, *own, *places],
        cwd=Path(__file__).parent,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def measure(name, slowness, staleness, folder):
    config = Config(
        population={"clients": len(GRAVITIES)},
        federation={"staleness": staleness, "rounds": ROUNDS},
    )
    with contextlib.redirect_stderr(io.StringIO()), ThreadPoolExecutor(1) as thread:
        served = thread.submit(serve, config, folder, progress=False)
        while not (is_served(folder) or served.done()):
            time.sleep(0.05)
        seconds = [STEP_SECONDS] * (len(GRAVITIES) - 1) + [slowness * STEP_SECONDS]
        sites = [join(folder, site, each) for site, each in enumerate(seconds)]
        while any(site["state"] == "invited" for site in read_status(folder)["sites"]):
            time.sleep(0.05)
        started = time.perf_counter()
        run = served.result()
        whole = time.perf_counter() - started
    for site in sites:
        site.wait()
    rounds = sum(line["seconds"] for line in run.metrics)
    counted = sum(len(GRAVITIES) - 1 in line["clients"] for line in run.metrics)
    print(f"{name}: {whole:.0f} s, of which the rounds took {rounds:.0f} s. ", end="")
    print(f"The last site counted in {counted} rounds of {len(run.metrics)}", flush=True)


for fleet, speeds in FLEETS.items():
    with tempfile.TemporaryDirectory() as scratch:
        measure(fleet, *speeds, Path(scratch, "run"))
