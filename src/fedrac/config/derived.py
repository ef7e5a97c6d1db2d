"""A run's config.toml holds what followed from other settings too. Its [derived] says which."""

import math
from contextlib import suppress
from typing import Any

from fedrac.config.base import fields_of
from fedrac.config.layers import Table
from fedrac.config.parts import parts_of
from fedrac.config.schema import Config
from fedrac.config.tags import values_of, with_values
from fedrac.core.errors import BadInput

MOST_PER_ROUND = "most_clients_per_round"  # what was shrunk to fit, as the preset is not kept
DERIVABLE = {key for key, field in fields_of(Config).items() if field.default is None}


def still_derived(table: Table, above: Table) -> Any:
    """The [derived] of a file's `table`, less the settings that the layer `above` it gives."""
    record = table["derived"] if "derived" in table else _derived_unrecorded(table)
    if not isinstance(record, dict):
        return record
    given = set(parts_of(above))
    return {key: value for key, value in record.items() if key not in given}


def is_stored_settings(table: Table) -> bool:
    """Whether fedrac wrote this settings file, as a run's config.toml."""
    return "derived" in table or bool(_derived_unrecorded(table))


def underived(config: Config) -> Config:
    """Without each setting that still has the value that was derived for it."""
    for key, value in config.derived.items():
        is_most = key == MOST_PER_ROUND and type(value) is int and value > 0
        if not (is_most or key in DERIVABLE):
            raise BadInput(f"derived.{key:.80} is not as fedrac wrote it. Delete that line.")
    recorded = values_of(config, config.derived.keys() - {MOST_PER_ROUND})
    stale = [key for key, value in recorded.items() if value == config.derived[key]]
    most = {key: value for key, value in config.derived.items() if key == MOST_PER_ROUND}
    return with_values(config, dict.fromkeys(stale) | {"derived": most})


def _derived_unrecorded(table: Table) -> dict[str, Any]:
    """What fedrac 0.1 would have derived, if it wrote this file. These rules never change."""
    with suppress(AttributeError, KeyError, TypeError):  # a user's own file lacks some of these
        _ = table["format_version"], table["sites"]["wait"], table["ppo"]["critic_gain"]
        population, ppo = table["population"], table["ppo"]
        sizes = [len(draw.get("values", ())) for draw in population["vary"].values()]
        listed = population.get("table") or population.get("maps")
        usual = math.prod(sizes) if sizes and all(sizes) else 10
        return {
            "population.clients": population["clients"] if listed else usual,
            "federation.clients_per_round": min(6, population["clients"]),
            "ppo.critic_learning_rate": ppo["learning_rate"],
            "ppo.standardise_advantages": (ppo["optimizer"], ppo["objective"]) != ("adam", "kl"),
            "analysis.horizon": table["federation"]["rounds"],
        }
    return {}
