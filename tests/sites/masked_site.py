"""The real site loop and the real masks, round a learner that adds its number to every weight.

Usage: masked_site.py INVITATION POLICY [ROUND=STEP]...   It dies when it is asked for that step.
"""

import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from fedrac.config import Config
from fedrac.core.moments import Moments, Statistics
from fedrac.core.spaces import Spaces
from fedrac.privacy.masking import Masking
from fedrac.sites.invitation import read_invitation
from fedrac.sites.link import Link
from fedrac.sites.site import take_part

invitation, out = map(Path, sys.argv[1:3])
faults = {int(when): step for when, step in (pair.split("=") for pair in sys.argv[3:])}
ACTION = {"kind": "Box", "shape": [1], "low": [-1.0], "high": [1.0], "dtype": "float32"}
SPACES = Spaces({"kind": "Box", "shape": [2]}, ACTION)


def stand_in(config, clients):
    masking = Masking(config)

    def learn(task):
        samples = np.ones((config.ppo.steps, 2))
        return task.answer(
            steps=len(samples),
            changes={
                name: np.full_like(task.weights[name], 2**task.client) for name in task.networks
            },
            statistics=Statistics(Moments.of(samples), Moments.of(samples[:, 0])),
            metrics={"return": float(task.client), "kl": 0.01},
            spaces=SPACES,
        )

    def answer(task):
        if task.step and faults.get(task.round) == task.step:
            os.kill(os.getpid(), signal.SIGKILL)
        return masking(task, learn)

    return nullcontext(lambda tasks: list(map(answer, tasks)))


with Link(read_invitation(invitation)) as line:
    take_part(line, Config(), out, open_backend=stand_in)
