"""Compare a policy's tallies with the controller's and with their limits, and promote it or not."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.evaluation.comparisons import ROUNDING, Pair, Verdict, differences
from fedrac.store.evaluation import DEPLOY, KEEP, Decision
from fedrac.store.references import Played

DIRECTIONS = {"wins": "higher", "loses": "lower", "ties": "the same", "cannot tell": "cannot tell"}

Tallies = dict[str, dict[str, Any]]  # each one's figures, by its name


def broken_limits(config: Config, policy: Played, controller: Played | None) -> list[str]:
    """Return the limits that the mean of one client's episodes exceeds.

    No allowance is made for luck, and a limit that cannot be checked counts as broken.
    """
    if "cut" in policy.endings and "cut-episodes" not in config.population.allow:
        return list(config.safety.limits)
    broken = []
    for name, limit in config.safety.limits.items():
        most = _mean(controller, name) if limit == "controller" else limit
        if not _mean(policy, name) <= most + ROUNDING * abs(most):
            broken.append(name)
    return broken


def with_final_decisions(chosen: dict[str, Any], fresh: dict[str, Any]) -> dict[str, Any]:
    """Return the evaluation that chose a policy, with its `fresh` one and each client's decision.

    A client on which the policy failed, or broke a limit, in either one keeps its controller.
    """
    failed = {entry["client"] for entry in chosen.get("left_out", ()) if not entry.get("absent")}
    unsafe = failed | {entry["id"] for entry in chosen["clients"] if entry.get("broken_limits")}
    decided = {
        entry["id"]: KEEP if entry["id"] in unsafe else entry["decision"]
        for entry in fresh["clients"]
        if "decision" in entry
    }

    def with_decisions(summary: dict[str, Any]) -> dict[str, Any]:
        entries = [e | {"decision": decided.get(e["id"], KEEP)} for e in summary["clients"]]
        return summary | {"clients": entries} if decided else summary

    return with_decisions(chosen) | {"confirmed": with_decisions(fresh)}


def decision(verdict: Verdict | None) -> Decision:
    """Return what a client should run, given its verdict against the controller, with any doubt."""
    return DEPLOY if verdict == "wins" else KEEP


def compared_tallies(
    config: Config, pairs: Sequence[Pair], is_paired: bool
) -> tuple[Tallies, list[Tallies]]:
    """Return each tally of the policy and of the controller: for all clients, and for each.

    Whether more is worse is not known, so the verdict says only which way the policy's lies.
    """
    overall: Tallies = {}
    each: list[Tallies] = [{} for _ in pairs]
    names = {name for pair in pairs for played in pair for name in played.tallies} - {"cut"}
    for name in sorted(names):
        ours = np.array([_counts(pair.policy, name) for pair in pairs])
        theirs = np.array([_counts(pair.reference, name) for pair in pairs])
        of_all, of_each = differences(config, ours, theirs, is_paired)
        overall[name] = _figures(ours, theirs, of_all.verdict) | {"interval": of_all.interval}
        for tallies, own, controllers, difference in zip(each, ours, theirs, of_each, strict=True):
            tallies[name] = _figures(own, controllers, difference.verdict)
    return overall, each


def _figures(ours: np.ndarray, theirs: np.ndarray, verdict: Verdict) -> dict[str, Any]:
    means = {"policy": float(ours.mean()), "controller": float(theirs.mean())}
    return means | {"verdict": DIRECTIONS[verdict]}


def _counts(played: Played, name: str) -> Sequence[float]:
    return played.tallies.get(name) or [0.0] * len(played.returns)


def _mean(played: Played | None, name: str) -> float:
    return fmean(played.tallies[name]) if played and name in played.tallies else np.nan
