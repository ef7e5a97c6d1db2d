"""Time programs from outside, pinned to some cores.

A program prints "round", and any JSON, as each round ends. It then waits for a line of input, so
that rivals can take turns: a shared machine's speed drifts by more than rivals differ.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import fmean
from time import perf_counter

import psutil

from fedrac.core.runtime import ONE_THREAD

HERE = Path(__file__).parent
CORES = sorted(os.sched_getaffinity(0))


class Program:
    """Launched by `with`, which ends by letting it finish, or else by closing its input."""

    def __init__(self, *command, cores=1, variables=None):
        self.command, self.cores, self.variables = list(map(str, command)), cores, variables or {}
        self.seconds, self.records = [], []  # for each round. The first includes the launch
        self.may_finish = True

    def __enter__(self):
        # A forced BLAS kernel, or no cache of bytecode, would hold everyone back.
        unwanted = ("OPENBLAS_", "PYTHONDONTWRITEBYTECODE")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(unwanted)}
        self._launched = perf_counter()
        self._process = subprocess.Popen(
            self.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment | ONE_THREAD | {"PYTHONWARNINGS": "ignore"} | self.variables,
            preexec_fn=lambda: os.sched_setaffinity(0, CORES[-self.cores :]),
        )
        self._wait_for_round(self._launched)
        return self

    def __exit__(self, *_):
        self._process.communicate("\n" * self.may_finish)
        self.whole = perf_counter() - self._launched
        if self._process.returncode:
            sys.exit(f"{self.command} failed")

    def run(self, rounds=1):
        for _ in range(rounds):
            started = perf_counter()
            print(file=self._process.stdin, flush=True)
            self._wait_for_round(started)

    def megabytes(self):
        """The sum, over the process and its children, of the most memory that each has held."""
        parent, kilobytes = psutil.Process(self._process.pid), 0
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                kilobytes += int(status.split("VmHWM:")[1].split()[0])
        return kilobytes / 1024

    def _wait_for_round(self, started):
        line = next((line for line in self._process.stdout if line.startswith("round")), None)
        if line is None:
            sys.exit(f"{self.command} ended early")
        self.seconds.append(perf_counter() - started)
        self.records.append(json.loads(line.removeprefix("round").strip() or "{}"))


def take_turns(programs, turns, warm_up=1):
    """Each program's mean round after its first `warm_up`, with all that happens between rounds."""
    with ExitStack() as running:
        for program in programs:
            running.enter_context(program).run(warm_up - 1)
        for _ in range(turns):
            for program in programs:
                program.run()
    return [fmean(program.seconds[warm_up:]) for program in programs]


def fedrac(source, *settings, cores=1):
    return Program(sys.executable, HERE / "fedrac_loop.py", source, *settings, cores=cores)
