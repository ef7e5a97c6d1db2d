"""What a run's protection covers, in plain words: the same for the terminal and for the report."""

import math
from collections.abc import Iterable

from fedrac.config import Config
from fedrac.federation.server.records import Record


def privacy_in_words(config: Config, records: Iterable[Record]) -> list[str]:
    """The settings may have changed since a round, so its own line has to bear them out."""
    if not config.privacy.name:
        return []
    rounds = [record for record in records if "clients" in record]  # a site's own lines have none
    if bare := sum(not _is_protected(config, record) for record in rounds):
        return [
            f"{config.privacy.name} is set, but {bare:,} of the {len(rounds):,} rounds ran without "
            "it, so it does not protect this run."
        ]
    if config.privacy.secure_aggregation:
        return _masking(rounds)
    return [
        f"{_spending(config, rounds)}, on whether a whole client took part.",
        "That covers policy.safetensors and its exports"
        + " without a client's context" * bool(config.population.context)
        + ", but not the run in start_from" * bool(config.start_from)
        + ".",
        "It covers no other file, no score and no report, and the coordinator is trusted.",
    ]


def _masking(rounds: list[Record]) -> list[str]:
    lines = [
        "Secure aggregation: the coordinator saw only sums of changes, moments and metrics.",
        "Who took part is not hidden.",
    ]
    if ungrouped := sum("groups" not in record for record in rounds):
        lines.append(
            f"{ungrouped:,} of the {len(rounds):,} rounds were not summed in fixed groups, so a "
            "site's own moments and returns may follow from their sums."
        )
    if any(record.get("regrouped") for record in rounds):
        lines.append("A group went on without a revoked site, whose own numbers may follow.")
    return lines


def _is_protected(config: Config, record: Record) -> bool:
    return "privacy" in record and ("epsilon" in record) == bool(config.privacy.epsilon)


def _spending(config: Config, rounds: list[Record]) -> str:
    budget = f"{config.privacy.epsilon:g}, at δ = {config.privacy.delta:g}"
    if not rounds:  # the first scales have had their part
        return f"May spend ε = {budget}"
    spent = max(record["epsilon"] for record in rounds)
    return f"Spent ε = {math.ceil(1000 * spent) / 1000:g} of {budget}"
