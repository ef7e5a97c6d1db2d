"""The real site loop around a learner that only adds 1 to every weight, and can misbehave.

Usage: light_site.py INVITATION POLICY [ROUND=FAULT]...   Round 0 is the joining.
"""

import os
import signal
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedrac.config import Config
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.moments import Moments, Statistics
from fedrac.core.spaces import Spaces
from fedrac.federation.outcomes import Report
from fedrac.sites import protocol, wire
from fedrac.sites.invitation import read_invitation
from fedrac.sites.link import Link
from fedrac.sites.site import take_part

invitation, out = map(Path, sys.argv[1:3])
faults = {int(when): fault for when, fault in (pair.split("=") for pair in sys.argv[3:])}
fault = faults.get(0)
ACTION = {"kind": "Box", "shape": [1], "low": [-1.0], "high": [1.0], "dtype": "float32"}
if fault == "car":
    ACTION |= {"low": [None], "high": [None]}
SPACES = Spaces({"kind": "Box", "shape": [3 if fault == "spaces" else 2]}, ACTION)


def answer(config, task):
    global fault
    fault = faults.get(task.round) if task.kind == "train" else None
    if fault in ("SIGKILL", "SIGSTOP"):
        os.kill(os.getpid(), getattr(signal, fault))
    if fault == "slow":
        print("waiting at the gate", flush=True)
        while not out.with_name("gate").exists():
            time.sleep(0.02)
    step = 1000 if fault and fault != "doubled" else 1  # so that any harm to the model shows
    changes = {name: np.full_like(task.weights[name], step) for name in task.networks}
    samples = np.ones((config.ppo.steps, 2))
    statistics = Statistics(Moments.of(samples), Moments.of(samples[:, 0]))
    metrics = {"return": 1e300 if fault == "vast" else 1.0, "kl": 0.01}
    report = Report(task.kind, task.round, task.client, len(samples), changes, statistics, metrics)
    match fault:
        case "nan":
            changes["critic"][0] = np.nan
        case "misshapen":
            changes["actor"] = changes["actor"][1:]
        case "oversized":
            changes["actor"] = np.zeros(2_000_000, np.float32)
        case "forged":
            metrics["round"] = 99.0
            wire.METRICS += ("round",)
    return replace(report, spaces=SPACES)


@contextmanager
def stand_in(config, clients):
    yield lambda tasks: [answer(config, task) for task in tasks]


class FaultyLink(Link):
    def ask(self, path, body=None, **options):
        if path.startswith("/report") and fault == "doubled":
            super().ask(path, body)
            options = {}
        if path.startswith("/report") and fault == "truncated":
            body = body[:-5]
        return super().ask(path, body, **options)


if fault == "protocol":
    protocol.VERSION = "0"
try:
    with FaultyLink(read_invitation(invitation)) as line:
        take_part(line, Config(), out, open_backend=stand_in)
except (BadInput, RunFailed) as error:
    sys.exit(f"{type(error).__name__}: {error}")
