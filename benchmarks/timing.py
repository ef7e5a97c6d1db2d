"""Time a program from outside, pinned to some cores. It prints "round …" as each round ends."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter

import psutil

from fedrac.runtime import ONE_THREAD

HERE = Path(__file__).parent
CORES = sorted(os.sched_getaffinity(0))


@dataclass
class Timing:
    ends: list = field(default_factory=list)  # seconds from launch to the end of each round
    lines: list = field(default_factory=list)
    megabytes: list = field(default_factory=list)  # at each tenth round: see `peak_megabytes`
    whole: float = 0.0

    def round(self, warm_up=1):
        """The mean steady round, with all that happens between rounds."""
        return (self.ends[-1] - self.ends[warm_up - 1]) / (len(self.ends) - warm_up)

    def evaluation_share(self):
        return sum(json.loads(line).get("eval_seconds", 0) for line in self.lines) / self.whole


def launch(command, cores=1, variables=None):
    # A forced BLAS kernel, or no cache of bytecode, would hold everyone back.
    unwanted = ("OPENBLAS_", "PYTHONDONTWRITEBYTECODE")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(unwanted)}
    return subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        text=True,
        env=environment | ONE_THREAD | {"PYTHONWARNINGS": "ignore"} | (variables or {}),
        preexec_fn=lambda: os.sched_setaffinity(0, CORES[-cores:]),
    )


def timed(command, cores=1, variables=None, memory=False):
    timing, started = Timing(), perf_counter()
    with launch(command, cores, variables) as process:
        for line in process.stdout:
            if line.startswith("round"):
                timing.ends.append(perf_counter() - started)
                timing.lines.append(line.removeprefix("round"))
                if memory and len(timing.ends) % 10 == 0:
                    timing.megabytes.append(peak_megabytes(process.pid))
    timing.whole = perf_counter() - started
    if process.returncode:
        sys.exit(f"{command} failed")
    return timing


def peak_megabytes(pid):
    """The sum, over a process and its children, of the most memory that each has held."""
    kilobytes = 0
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with suppress(OSError, IndexError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            kilobytes += int(status.split("VmHWM:")[1].split()[0])
    return kilobytes / 1024


def fedrac(preset, *settings, **options):
    return timed([sys.executable, HERE / "fedrac_loop.py", preset, *settings], **options)


def floor(preset, *settings):
    with launch([sys.executable, HERE / "floor.py", preset, *settings]) as process:
        return json.loads(process.stdout.read())
