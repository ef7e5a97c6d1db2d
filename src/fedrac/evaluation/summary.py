"""An evaluation as evaluation.json holds it, and as `fedrac evaluate --json` prints it."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.evaluation.comparisons import (
    Difference,
    Pair,
    Verdict,
    clients_differ,
    doubts_about,
    early_shares,
    mean_lengths,
    paired,
    unpaired,
)
from fedrac.evaluation.references import plays_in
from fedrac.federation.outcomes import Failure, Report
from fedrac.federation.server import records
from fedrac.population.clients import Params, client_name, held_out
from fedrac.store.evaluation import Doubt
from fedrac.store.references import Plays

ENDINGS = ("episode_length", "early_terminations")

Entry = dict[str, Any]


def summarise(
    config: Config,
    clients: Sequence[Params],
    reports: Sequence[Report],
    failures: Sequence[Failure],
    references: Mapping[str, Plays],
    repeats: bool = True,
) -> Entry:
    """Return the figures of the clients that train. Those of the rest are under "held_out".

    Args:
        config: The run's settings.
        clients: Each client's parameters.
        reports: The policy's episodes, with any of the controller's that were interleaved.
        failures: The clients that brought none.
        references: Each one's episodes, where they were played apart.
        repeats: Whether those had the same luck as the policy's.
    """
    is_paired = dict.fromkeys(references, repeats)
    if rivals := [report.rival for report in reports if report.rival]:
        apart_and_by_turns = references.get("controller", {}) | plays_in(rivals)
        references = {**references, "controller": apart_and_by_turns}
        is_paired["controller"] = all(report.same_starts for report in reports if report.rival)
    apart = held_out(config.population)
    entries = {r.client: _client(config, r, clients[r.client]) for r in reports}
    failed = {failure.client for failure in failures if not failure.absent} - entries.keys()
    trained = [report for report in reports if report.client not in apart]
    summary = _group(config, trained, failed - apart, references, is_paired, entries)
    if rivals:
        summary["interleaved"] = True
    if apart:
        others = [report for report in reports if report.client in apart]
        summary["held_out"] = _group(config, others, failed & apart, references, is_paired, entries)
    returns = np.array([report.returns for report in reports if report.returns])
    same_episodes = config.evaluation.same_episodes
    summary["clients_differ"] = clients_differ(returns, same_episodes) if returns.size else None
    summary["clients"] = list(entries.values())
    if missing := [failure for failure in failures if failure.client not in entries]:
        summary["left_out"] = [_left_out(config, each, clients[each.client]) for each in missing]
    return summary


def tried_clients(reports: Sequence[Report], failures: Sequence[Failure]) -> list[int]:
    """Return the clients on which a policy ran, to the end or to a failure."""
    failed = [failure.client for failure in failures if not failure.absent]
    return sorted({report.client for report in reports}.union(failed))


def endings(reports: Sequence[Report]) -> dict[str, float]:
    """Return the mean length of the reports' episodes, and the share that terminated early."""
    known = {name: [r.metrics[name] for r in reports if name in r.metrics] for name in ENDINGS}
    return {name: fmean(values) for name, values in known.items() if values}


def _client(config: Config, report: Report, params: Params) -> Entry:
    count = len(report.returns)
    return (dict.fromkeys(ENDINGS) | endings([report]) | records.tallies([report])) | {
        "id": report.client,
        "name": client_name(config.population, report.client, params),
        "params": params,
        "held_out": report.client in held_out(config.population),
        "return": report.metrics["return"],
        "stderr": float(np.std(report.returns, ddof=1)) / math.sqrt(count) if count > 1 else None,
        "references": {},
        "verdicts": {},
    }


def _left_out(config: Config, failure: Failure, params: Params) -> Entry:
    return {
        "client": failure.client,
        "cause": failure.cause,
        "name": client_name(config.population, failure.client, params),
        "absent": failure.absent,
        "held_out": failure.client in held_out(config.population),
    }


def _group(
    config: Config,
    reports: Sequence[Report],
    failed: set[int],
    references: Mapping[str, Plays],
    is_paired: Mapping[str, bool],
    entries: Mapping[int, Entry],
) -> Entry:
    """Return the figures of these clients together, and add each one's verdicts to its entry."""
    means = {}
    comparisons = {}
    policy = plays_in(reports)
    for name, reference in references.items():
        if not (both := [client for client in policy if client in reference]):
            continue
        pairs = [Pair(policy[client], reference[client]) for client in both]
        ours = np.array([pair.policy.returns for pair in pairs])
        theirs = np.array([pair.reference.returns for pair in pairs])
        if is_paired[name]:
            overall, each = paired(ours, theirs, config.evaluation.same_episodes)
        else:
            overall, each = unpaired(ours, theirs)
        means[name] = float(theirs.mean())
        doubts = doubts_about(config, name, pairs)
        comparisons[name] = _comparison(overall, pairs, doubts) | {"paired": is_paired[name]}
        if failed:
            comparisons[name] |= _verdict_with_failures(overall, doubts, failed, reference)
        for client, pair, difference in zip(both, pairs, each, strict=True):
            doubts = doubts_about(config, name, [pair])
            entries[client]["references"][name] = float(np.mean(reference[client].returns))
            entries[client]["verdicts"][name] = _verdict(difference, doubts)
    record = records.evaluation_record(reports)
    return (endings(reports) | records.tallies(reports)) | {
        "mean_return": record["eval_return"],
        "worst_return": record["eval_worst"],
        "references": means,
        "comparisons": comparisons,
    }


def _comparison(difference: Difference, pairs: Sequence[Pair], doubts: list[Doubt]) -> Entry:
    mean, margin = difference
    return {
        "verdict": _verdict(difference, doubts),
        "difference": mean,
        "interval": [mean - margin, mean + margin] if math.isfinite(margin) else None,
        "more_episodes": difference.more_episodes(len(pairs[0].policy.returns)),
        "clients": len(pairs),
        "early_endings": early_shares(pairs),
        "episode_lengths": mean_lengths(pairs),
        "doubts": doubts,
    }


def _verdict(difference: Difference, doubts: Sequence[Doubt]) -> Verdict:
    return "cannot tell" if doubts and difference.verdict != "loses" else difference.verdict


def _verdict_with_failures(
    difference: Difference, doubts: list[Doubt], failed: set[int], reference: Plays
) -> Entry:
    """Return the verdict of a policy that fails. It loses to a reference that runs there."""
    doubts = ["failures", *doubts]
    verdict = _verdict(difference, doubts) if failed.isdisjoint(reference) else "loses"
    return {"verdict": verdict, "doubts": doubts}
