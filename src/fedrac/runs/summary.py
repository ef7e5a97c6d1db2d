"""An evaluation as evaluation.json holds it, and as `fedrac evaluate --json` prints it."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.federation.messages import Failure, Report
from fedrac.federation.server import records
from fedrac.federation.server.references import Returns
from fedrac.population.holdout import held_out
from fedrac.population.names import client_name
from fedrac.population.params import Params
from fedrac.runs.comparisons import Difference, clients_differ, paired

ENDINGS = ("episode_length", "early_terminations")

Entry = dict[str, Any]


def summarise(
    config: Config,
    clients: Sequence[Params],
    reports: Sequence[Report],
    failures: Sequence[Failure],
    references: Mapping[str, Returns],
) -> Entry:
    """Its own figures are of the clients that train. Those of the rest are under "held_out"."""
    apart, same_episodes = held_out(config.population), config.evaluation.same_episodes
    entries = {r.client: _client(config, r, clients[r.client]) for r in reports}
    trained = [report for report in reports if report.client not in apart]
    summary = _group(trained, references, entries, same_episodes)
    if apart:
        others = [report for report in reports if report.client in apart]
        summary["held_out"] = _group(others, references, entries, same_episodes)
    returns = [report.returns for report in reports if report.returns]
    return summary | {
        "clients_differ": clients_differ(np.array(returns), same_episodes) if returns else None,
        "clients": list(entries.values()),
        **({"left_out": records.left_out(failures)} if failures else {}),
    }


def endings(reports: Sequence[Report]) -> dict[str, float]:
    """The mean length of their episodes, and the share that terminated early."""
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


def _group(
    reports: Sequence[Report],
    references: Mapping[str, Returns],
    entries: Mapping[int, Entry],
    same_episodes: bool,
) -> Entry:
    """The figures of these clients together. Each one's own verdicts go into its entry."""
    means, comparisons = {}, {}
    for name, returns in references.items():
        if both := [r for r in reports if r.returns and r.client in returns]:
            theirs = np.array([returns[report.client] for report in both])
            whole, each = paired(np.array([r.returns for r in both]), theirs, same_episodes)
            means[name], comparisons[name] = float(theirs.mean()), _comparison(whole, len(both))
            for report, mean, own in zip(both, theirs.mean(1).tolist(), each, strict=True):
                entries[report.client]["references"][name] = mean
                entries[report.client]["verdicts"][name] = own.verdict
    record = records.evaluation_record(reports)
    return (endings(reports) | records.tallies(reports)) | {
        "mean_return": record["eval_return"],
        "worst_return": record["eval_worst"],
        "references": means,
        "comparisons": comparisons,
    }


def _comparison(difference: Difference, clients: int) -> Entry:
    mean, margin = difference
    return {
        "verdict": difference.verdict,
        "difference": mean,
        "interval": [mean - margin, mean + margin] if math.isfinite(margin) else None,
        "clients": clients,
    }
