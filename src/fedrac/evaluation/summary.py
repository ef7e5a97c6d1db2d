"""An evaluation as evaluation.json holds it, and as `fedrac evaluate --json` prints it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from fedrac.config import Config, Population
from fedrac.config.base import with_values
from fedrac.evaluation.comparisons import (
    Pair,
    Verdict,
    clients_differ,
    differences,
    doubts_about,
    early_shares,
    mean_lengths,
)
from fedrac.evaluation.references import plays_in
from fedrac.evaluation.safety import broken_limits, compared_tallies, decision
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
    if config.safety.limits:
        summary["limits"] = config.safety.limits
        breaking = [report for report in trained if entries[report.client].get("broken_limits")]
        summary["breaking_clients"] = len(breaking)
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
    entry: Entry = dict.fromkeys(ENDINGS) | endings([report]) | records.tallies([report])
    if report.own_shield:
        entry["own_shield"] = True
    return entry | {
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
    breaking = set()
    for client, played in policy.items() if config.safety.limits else ():
        broken = broken_limits(config, played, references.get("controller", {}).get(client))
        entries[client]["broken_limits"] = broken
        if broken:
            breaking.add(client)
    for name, reference in references.items():
        if not (pairs := {c: Pair(policy[c], reference[c]) for c in policy if c in reference}):
            continue
        means[name] = fmean(fmean(pair.reference.returns) for pair in pairs.values())
        comparisons[name] = _compared(config, name, pairs, is_paired[name], breaking, entries)
        if failed:
            comparisons[name] |= _with_failures(comparisons[name], failed, reference)
    record = records.evaluation_record(reports)
    return (endings(reports) | records.tallies(reports)) | {
        "mean_return": record["eval_return"],
        "worst_return": record["eval_worst"],
        "references": means,
        "comparisons": comparisons,
    }


def _compared(
    config: Config,
    reference: str,
    by_client: Mapping[int, Pair],
    is_paired: bool,
    breaking: set[int],
    entries: Mapping[int, Entry],
) -> Entry:
    """Return the comparison with one reference, and add each client's own to its entry."""
    pairs = list(by_client.values())
    ours = np.array([pair.policy.returns for pair in pairs])
    theirs = np.array([pair.reference.returns for pair in pairs])
    overall, each = differences(config, ours, theirs, is_paired)
    for (client, pair), difference in zip(by_client.items(), each, strict=True):
        doubts = _doubts(config, reference, [pair], client in breaking)
        entries[client]["references"][reference] = float(np.mean(pair.reference.returns))
        entries[client]["verdicts"][reference] = _verdict(difference.verdict, doubts)
    doubts = _doubts(config, reference, pairs, bool(breaking))
    comparison: Entry = {
        "verdict": _verdict(overall.verdict, doubts),
        "difference": overall.mean,
        "interval": overall.interval,
        "more_episodes": overall.more_episodes(ours.shape[1]),
        "clients": len(pairs),
        "early_endings": early_shares(pairs),
        "episode_lengths": mean_lengths(pairs),
        "doubts": doubts,
        "paired": is_paired,
    }
    if reference == "controller":
        comparison["tallies"], tallies = compared_tallies(config, pairs, is_paired)
        for client, own in zip(by_client, tallies, strict=True):
            entries[client]["tallies"] = own
            entries[client]["decision"] = decision(entries[client]["verdicts"][reference])
    return comparison


def _doubts(config: Config, reference: str, pairs: Sequence[Pair], breaks: bool) -> list[Doubt]:
    doubts = doubts_about(config, reference, pairs)
    return ["limits", *doubts] if breaks else doubts


def _verdict(verdict: Verdict, doubts: Sequence[Doubt]) -> Verdict:
    return "cannot tell" if doubts and verdict != "loses" else verdict


def _with_failures(comparison: Entry, failed: set[int], reference: Plays) -> Entry:
    """Return the verdict of a policy that fails. It loses to a reference that runs there."""
    doubts: list[Doubt] = ["failures", *comparison["doubts"]]
    verdict = _verdict(comparison["verdict"], doubts) if failed.isdisjoint(reference) else "loses"
    return {"verdict": verdict, "doubts": doubts}


def own_summary(config: Config, report: Report) -> Entry:
    """Return the summary of one client's report, as if that client were the whole fleet."""
    alone = with_values(
        config, {"population": Population(clients=1, allow=config.population.allow)}
    )
    rival = report.rival and replace(report.rival, client=0)
    return summarise(alone, [{}], [replace(report, client=0, rival=rival)], [], {})
