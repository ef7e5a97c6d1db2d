"""What a run's protection covers, in plain words: the same for the terminal and for the report."""

import math
from collections.abc import Iterable

from fedrac.config import Config
from fedrac.federation.server.records import Record


def privacy_in_words(config: Config, records: Iterable[Record]) -> list[str]:
    privacy = config.privacy
    if privacy.secure_aggregation:
        return [
            "Secure aggregation: the coordinator saw only sums of changes, moments and metrics.",
            "So no client's own score is known. Who took part, and the sums, are not hidden.",
        ]
    if not privacy.epsilon:
        return []
    spent = max((record.get("epsilon", 0) for record in records), default=0)
    return [
        f"Spent ε = {math.ceil(1000 * spent) / 1000:g} of {privacy.epsilon:g}, at δ = "
        f"{privacy.delta:g}, on whether a whole client took part.",
        "That covers policy.safetensors and its exports"
        + ", but not the run in start_from" * bool(config.start_from)
        + ".",
        "It covers no other file, no score and no report, and the coordinator is trusted.",
    ]
