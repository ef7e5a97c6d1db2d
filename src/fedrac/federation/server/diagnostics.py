"""The coordinator's half of the diagnostics. Networks go to the states, never the reverse."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from fedrac.core.arrays import Arrays
from fedrac.federation.outcomes import Report
from fedrac.federation.server.dispatch import Results, Send
from fedrac.federation.server.records import Record
from fedrac.federation.state import State
from fedrac.federation.tasks import Diagnose, Train
from fedrac.learners.analysed.measures import agreement


def diagnose_round(send: Send, after: State, all_results: Sequence[Results]) -> Record:
    """Return the paper's measures of the round that led to the state `after`."""
    sent = {task.client: task for task in all_results[0].tasks if isinstance(task, Train)}
    local = _local_networks(after, all_results)
    reports, _ = send(_plan_diagnosis(sent, after, local))
    return _diagnosis_record(sent, local, reports)


def _local_networks(after: State, all_results: Sequence[Results]) -> dict[int, Arrays]:
    """Return both networks of each client that finished the round, in one stage or in two."""
    networks: dict[int, Arrays] = defaultdict(dict)
    for results in all_results:
        starts = {task.client: task.weights for task in results.tasks if isinstance(task, Train)}
        for report in results.reports:
            for name, change in report.changes.items():
                networks[report.client][name] = starts[report.client][name] + change
    return {client: own for client, own in networks.items() if len(own) == len(after.weights)}


def _plan_diagnosis(
    sent: dict[int, Train], after: State, local: dict[int, Arrays]
) -> list[Diagnose]:
    """Return the tasks that have each client measure the round's networks.

    Args:
        sent: The round's first tasks, from which a client can collect its rollout again.
        after: The state after the round.
        local: The networks that each client fitted.
    """
    critics = np.stack([own["critic"] for own in local.values()])
    tasks = []
    for client, own in local.items():
        weights = sent[client].weights | {f"own_{name}": flat for name, flat in own.items()}
        weights |= {"new_actor": after.weights_of(client)["actor"], "critics": critics}
        peers = tuple(other for other in local if other != client)
        task = sent[client].as_kind(Diagnose, weights=weights, peers=peers, pinned=True, quorum=0)
        tasks.append(task)
    return tasks


def _diagnosis_record(
    sent: dict[int, Train], local: dict[int, Arrays], reports: Sequence[Report]
) -> Record:
    """Return the means of the clients' measures, and how far their updates agree."""
    names = sorted({name for report in reports for name in report.metrics})
    means = {name: fmean(r.metrics[name] for r in reports if name in r.metrics) for name in names}
    updates = np.stack([own["actor"] - sent[c].weights["actor"] for c, own in local.items()])
    return {"kappa": None, "omega": None} | means | {"agreement": agreement(updates)}
