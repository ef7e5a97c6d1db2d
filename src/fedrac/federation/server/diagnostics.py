"""The coordinator's half of the diagnostics. Networks go to the states, never the reverse."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from fedrac.core.arrays import Arrays
from fedrac.federation.messages import NETWORKS, Report, Task
from fedrac.federation.server.records import Record
from fedrac.federation.state import State
from fedrac.learners.analysed.measures import agreement
from fedrac.learners.protocol import Turn


def local_networks(reports: Sequence[Report]) -> dict[int, Arrays]:
    """Both networks of each client that finished the round, in one stage or in two."""
    networks: dict[int, Arrays] = defaultdict(dict)
    for report in reports:
        networks[report.client] |= report.weights
    return {client: own for client, own in networks.items() if len(own) == len(NETWORKS)}


def plan_diagnosis(sent: dict[int, Task], after: State, local: dict[int, Arrays]) -> list[Task]:
    """`sent` has the round's first tasks, from which a client can collect its rollout again."""
    critics = np.stack([own["critic"] for own in local.values()])
    return [
        replace(
            sent[client],
            kind="diagnose",
            weights=sent[client].weights
            | {"new_actor": after.weights_of(client)["actor"], "critics": critics}
            | {f"own_{name}": weights for name, weights in own.items()},
            steering={},
            peers=tuple(other for other in local if other != client),
            pinned=True,
            quorum=0,
            turn=Turn(),
        )
        for client, own in local.items()
    ]


def diagnosis_record(
    sent: dict[int, Task], local: dict[int, Arrays], reports: Sequence[Report]
) -> Record:
    names = sorted({name for report in reports for name in report.metrics})
    means = {name: fmean(r.metrics[name] for r in reports if name in r.metrics) for name in names}
    updates = np.stack([own["actor"] - sent[c].weights["actor"] for c, own in local.items()])
    return {"kappa": None, "omega": None} | means | {"agreement": agreement(updates)}
