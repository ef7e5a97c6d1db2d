"""Diagnostics send each of a round's sites the critics of all of them, which must fit."""

import math
from dataclasses import replace

from fedrac.backends.sites import protocol, wire
from fedrac.config import Config
from fedrac.core.errors import BadInput
from fedrac.core.spaces import Spaces
from fedrac.federation.server.user_strategy import overrides
from fedrac.learners.models import model_for
from fedrac.population.context import describe_context

MOST_BYTES_IN_ALL = 2_000_000_000  # which the coordinator may have to hold at once
MOST_BYTES_FOR_A_SITE = 64_000_000
OTHER_COPIES = 3  # of both networks, in the same task
SMALLEST = Spaces(
    {"kind": "Box", "shape": [1]},
    {"kind": "Discrete", "shape": [], "sizes": [1], "starts": [0], "dtype": "int64"},
)


def check_diagnostics(config: Config, spaces: Spaces | None) -> None:
    """Before any site has told its `spaces`, the smallest ones stand in."""
    if not config.diagnostics.every:
        return
    each = 4 * _sizes(config, spaces or SMALLEST)["critic"]
    most = min(MOST_BYTES_FOR_A_SITE // each, math.isqrt(MOST_BYTES_IN_ALL // each))
    if (sites := _most_in_a_round(config)) > max(most, wire.COPIES_IN_A_TASK - OTHER_COPIES):
        raise BadInput(
            f"Diagnostics would send {sites:,} critics to each of a round's {sites:,} sites, "
            f"{sites**2 * each / 1e9:,.1f} GB or more. The limits are {MOST_BYTES_IN_ALL / 1e9:g} "
            f"GB, and {MOST_BYTES_FOR_A_SITE / 1e6:g} MB for one site. Lower "
            "federation.clients_per_round, or set diagnostics.every = 0."
        )


def most_reply_bytes(config: Config, spaces: Spaces, sizes: dict[str, int]) -> int:
    critics = MOST_BYTES_FOR_A_SITE if config.diagnostics.every else 0
    return wire.most_task_bytes(spaces, sizes) + protocol.MAX_JSON_BYTES + critics


def _most_in_a_round(config: Config) -> int:
    """A strategy that selects for itself may take them all."""
    chooses = overrides(config, "select_participants")
    return (config.population.clients if chooses else config.federation.clients_per_round) or 1


def _sizes(config: Config, spaces: Spaces) -> dict[str, int]:
    return model_for(config, replace(spaces, context=describe_context(config.population, []))).sizes
