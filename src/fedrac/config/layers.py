"""Lay one table of settings over another: a file over a preset, overrides over a file."""

from collections.abc import Mapping
from typing import Any

from fedrac.core.errors import BadInput

Table = dict[str, Any]

DRAWS = ("uniform", "log_uniform", "values")


def nested(dotted: Mapping[str, Any]) -> Table:
    """{"ppo.steps": 64} as {"ppo": {"steps": 64}}."""
    table: Table = {}
    for key, value in dotted.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        table = _merge(table, value)
    return table


def overlay(below: Table, above: Table) -> Table:
    """`above` wins, and also displaces what it contradicts in the population below."""
    merged = _merge(below, above)
    old, new = below.get("population", {}), above.get("population")
    if isinstance(new, dict) and isinstance(old, dict):
        merged["population"] = _overlay_population(_dotted_arguments(old), _dotted_arguments(new))
    return merged


def _merge(below: Table, above: Table) -> Table:
    merged = dict(below)
    for key, value in above.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge(merged[key], value) if both_tables else value
    return merged


def _overlay_population(old: Table, new: Table) -> Table:
    if new.get("table"):  # a new fleet, not a variation on the old one
        old = {key: value for key, value in old.items() if key not in ("clients", "vary")}
    if new.get("maps"):
        old = {key: value for key, value in old.items() if key != "clients"}
    merged = old | new
    fresh = new.get("vary", {}).keys() | new.get("kwargs", {}).keys()
    for part in ("vary", "kwargs"):
        if new.get(part) != {}:  # an empty table clears the one below
            kept = {key: value for key, value in old.get(part, {}).items() if key not in fresh}
            merged[part] = kept | new.get(part, {})
    return merged


def _dotted_arguments(population: Table) -> Table:
    """TOML reads `geom.leg.size = …` as nested tables; here it is one argument's name."""
    population = dict(population)
    for part in ("vary", "kwargs"):
        if part in population:
            if not isinstance(population[part], dict):
                raise BadInput(f"population.{part} should be a table of arguments.")
            population[part] = _dotted(population[part])
    return population


def _dotted(arguments: Table) -> Table:
    flat: Table = {}
    for key, value in arguments.items():
        is_model_part = str(key).split(".")[0] in ("geom", "body") and str(key).count(".") < 2
        if is_model_part and isinstance(value, dict) and not value.keys() & DRAWS:
            flat |= _dotted({f"{key}.{name}": item for name, item in value.items()})
        else:
            flat[key] = value
    return flat
