"""Measure whether a critic memorises its batch. Usage: memorising.py [SEED...]

It trains trial-depth's two critic-first arms on each seed, adds them to memorising.csv, and prints
the means over that file. Every tenth round, each client's critic is scored on the rollout that it
was fitted to and on a second one, which the same policy collects and nothing learns from.

If the deep critic memorises, it loses more from the first rollout to the second than the shallow
one does. Seeds 7600 to 7607 are for this test alone.
"""

import csv
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from panels import spelled
from tables import HERE, column, grouped, read_rows

from fedrac.backends.host import HANDLERS
from fedrac.backends.local import inline
from fedrac.federation.client.scaling import policy_from, scaled
from fedrac.federation.client.update import local_update
from fedrac.federation.tasks import Train
from fedrac.learners.advantages import explained_variance, generalised_advantages
from fedrac.learners.registry import learner_for
from fedrac.runs.train import start
from fedrac.study.plan import plan_study
from fedrac.study.spec import read_spec
from fedrac.study.statistics import mean_interval

TABLE = HERE / "memorising.csv"
SCORES = ("received_own", "fitted_own", "received_fresh", "fitted_fresh")
EVERY = 10
UNPLAYED = 10_000  # added to a round, it seeds a rollout that training never collects


def scores(config, environments, task, fitted):
    """The share of the returns' variance that each critic explains, in the order of SCORES."""
    policy = policy_from(config, task, task.round - 1)
    model, received = learner_for(config, policy.spaces), task.weights["critic"]
    for number in task.round, task.round + UNPLAYED:
        rollout = environments.rollout(replace(task, round=number), policy)
        steps = scaled(config, task, policy, rollout).steps
        now, then, refitted = (
            model.values(critic, seen, steps.raw_actions)[:, 0]
            for critic, seen in (
                (received, steps.observations),
                (received, steps.next_observations),
                (fitted, steps.observations),
            )
        )
        returns = now + generalised_advantages(steps, now, then, config.ppo.gamma, gae_lambda=1)
        yield from (explained_variance(values, returns) for values in (now, refitted))


def measure(job):
    """A run's median scores. One rollout whose returns hardly vary would swamp a mean."""
    found = []

    def update_and_score(config, environments, task):
        report = local_update(config, environments, task)
        if task.round % EVERY == 0:
            fitted = task.weights["critic"] + report.changes["critic"]
            found.append([*scores(config, environments, task, fitted)])
        return report

    with patch.dict(HANDLERS, {Train: update_and_score}):
        start(job.config, job.path, inline)
    return np.median(found, axis=0).round(4)


def record(seed):
    design = {"study.seeds": [seed], "evaluation.every": 100}
    with TemporaryDirectory() as folder:
        for job in plan_study(read_spec("trial-depth", design), Path(folder))[1]:
            if job.config.federation.order == "critic-first":
                row = len(job.config.ppo.critic_hidden), seed, *measure(job)
                with TABLE.open("a", newline="") as file:
                    csv.writer(file, lineterminator="\n").writerow(row)


for seed in sys.argv[1:]:
    record(int(seed))

drops = {}
for (layers,), rows in grouped(read_rows(TABLE), "layers").items():
    means = ", ".join(f"{name} {column(rows, name).mean():.2f}" for name in SCORES)
    drops[layers] = column(rows, "fitted_own") - column(rows, "fitted_fresh")
    print(f"{layers} layers, {len(rows)} seeds: {means}")
    print("  own − fresh:", spelled(mean_interval(drops[layers]), 2))
print("deep − shallow:", spelled(mean_interval(drops["4"] - drops["2"]), 2))
