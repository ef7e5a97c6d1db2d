"""Settings that follow from others: the defaults after a start from a controller, and [derived].

A run's config.toml spells every setting out. Its [derived] table says which ones fedrac worked out.
"""

import math
from contextlib import suppress
from typing import Any

from fedrac.config.base import fields_of, values_of, with_values
from fedrac.config.layers import Table, parts_of
from fedrac.config.schema import Config
from fedrac.core.errors import BadInput

# What a run had before there were an adaptive learner and convolutions, which came together.
FIRST_LEARNER = {"ppo": {"adaptive": False}, "network": {"images": False}}
PLAIN = {"federation": {"exchanges": 1, "selection": "uniform"}, **FIRST_LEARNER}
MOST_PER_ROUND = "most_clients_per_round"  # what was shrunk to fit, as the preset is not kept
OFTEN_CHOSEN = {"ppo.steps", "evaluation.references"}
DERIVABLE = {key for key, field in fields_of(Config).items() if field.default is None}


def still_derived(table: Table, above: Table) -> Any:
    """Return the [derived] of a file's `table`, less the settings that the layer `above` gives."""
    record = table["derived"] if "derived" in table else _derived_unrecorded(table)
    if not isinstance(record, dict):
        return record
    given = set(parts_of(above))
    return {key: value for key, value in record.items() if key not in given}


def is_stored_settings(table: Table) -> bool:
    """Return whether fedrac wrote this settings file, as a run's config.toml."""
    return "derived" in table or bool(_derived_unrecorded(table))


def predates_adaptive(table: Table) -> bool:
    """Return whether fedrac stored these settings before it had the adaptive learner."""
    ppo = table.get("ppo")
    return is_stored_settings(table) and isinstance(ppo, dict) and "adaptive" not in ppo


def underived(config: Config) -> Config:
    """Return `config` without each setting that still has the value that was derived for it."""
    for key, value in config.derived.items():
        is_most = key == MOST_PER_ROUND and type(value) is int and value > 0
        if not (is_most or key in DERIVABLE):
            raise BadInput(f"derived.{key:.80} is not as fedrac wrote it. Delete that line.")
    recorded = values_of(config, config.derived.keys() - {MOST_PER_ROUND})
    stale = [key for key, value in recorded.items() if value == config.derived[key]]
    most = {key: value for key, value in config.derived.items() if key == MOST_PER_ROUND}
    return with_values(config, dict.fromkeys(stale) | {"derived": most})


def _derived_unrecorded(table: Table) -> dict[str, Any]:
    """Return what the first release derived, if it wrote this file. These rules never change."""
    with suppress(AttributeError, KeyError, TypeError):  # a user's own file lacks some of these
        _ = table["format_version"], table["sites"]["wait"], table["ppo"]["critic_gain"]
        population = table["population"]
        ppo = table["ppo"]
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


def with_start_defaults(config: Config) -> Config:
    """Put them in place of the usual defaults, and never of a preset's or the user's settings."""
    defaults = _start_defaults(config)
    return with_values(config, {k: x for k, x in defaults.items() if not _is_given(config, k)})


def starting_from_controller(config: Config) -> Config:
    """Return the settings of a run that had left its start open, as if they had named that one."""
    config = with_values(underived(config), {"federation.start": "controller"})
    is_spelled_out = "format_version" in config.model_fields_set  # as in a stored config.toml
    return over_usual_defaults(config) if is_spelled_out else config


def over_usual_defaults(config: Config) -> Config:
    """Put them in place of usual defaults that an earlier run's config.toml has spelled out."""
    defaults = _start_defaults(config)
    usual = values_of(Config(ppo={"adaptive": config.ppo.adaptive}), defaults)
    for key, value in values_of(config, defaults.keys() & OFTEN_CHOSEN).items():
        if value != usual[key]:  # the user's own choice
            del defaults[key], usual[key]
    return with_values(config, defaults) if values_of(config, usual) == usual else config


def _start_defaults(config: Config) -> dict[str, Any]:
    """Return what changes for a policy that is already good, and explores with little noise."""
    ppo = config.ppo
    for_any_learner: dict[str, Any] = {
        "ppo.observation_clip": 10.0,  # a controller keeps its readings in a narrow band
        "evaluation.references": ["controller"],  # the machines may be real, so nothing random acts
    }
    if config.uses_sac:
        return for_any_learner
    return for_any_learner | {
        "ppo.steps": 2048,  # twins share them, and the imitation gets one rollout of each client
        "ppo.twins": ppo.steps > 1 and not config.population.keep_alive,
        "ppo.min_beta": min(0.25, ppo.max_beta),  # or with nothing to learn, noise fills the KL
        "ppo.initial_beta": 2.0,  # while the critic settles
    }


def _is_given(config: Config, key: str) -> bool:
    section = getattr(config, key.partition(".")[0])
    name = key.partition(".")[2]
    return name in section.model_fields_set and getattr(section, name) is not None
