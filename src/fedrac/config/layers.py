"""Lay one table of settings over another: a file over a preset, overrides over a file."""

from collections.abc import Callable, Mapping
from typing import Any

from fedrac.config.parts import parts_of, wholes_of, with_part
from fedrac.core.errors import BadInput

Table = dict[str, Any]

DRAWS = ("uniform", "log_uniform", "evenly_spaced", "values")
KWARGS = "population.kwargs."


def nested(dotted: Mapping[str, Any]) -> Table:
    """{"ppo.steps": 64} as {"ppo": {"steps": 64}}. An argument's name keeps its dots."""
    table: Table = {}
    for key, value in dotted.items():
        for part in reversed(key.split(".", 2 if key.startswith(KWARGS) else -1)):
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
    named = new.get("vary", {}).keys() | new.get("kwargs", {}).keys()
    settled = {*new.get("vary", {}), *parts_of(new.get("kwargs", {}))}
    for part in ("vary", "kwargs"):
        if new.get(part) != {}:  # an empty table clears the one below
            kept = {
                name: value
                for name, value in old.get(part, {}).items()
                if name not in named and settled.isdisjoint(wholes_of(name))
            }
            merged[part] = kept | new.get(part, {})
    return merged | {"kwargs": _folded(merged["kwargs"])}


def _folded(kwargs: Table) -> Table:
    """Move each dotted name into the table or list that it is a part of, if that is here too."""
    folded = dict(kwargs)
    for name in sorted(kwargs, key=lambda name: name.count(".")):
        if whole := next((whole for whole in wholes_of(name)[:-1] if whole in folded), None):
            folded[whole] = with_part(folded[whole], whole, name, folded.pop(name))
    return folded


def _dotted_arguments(population: Table) -> Table:
    """TOML reads `geom.leg.size = …` as nested tables; here it is one argument's name."""
    population = dict(population)
    parts = {"vary": _holds_draws, "context_ranges": _holds_draws, "kwargs": _is_part_of_a_robot}
    for part, holds_names in parts.items():
        if part in population:
            if not isinstance(population[part], dict):
                raise BadInput(f"population.{part} should be a table of arguments.")
            population[part] = _dotted(population[part], holds_names)
    return population


def _dotted(arguments: Table, holds_names: Callable[[str, Table], bool]) -> Table:
    flat: Table = {}
    for name, value in arguments.items():
        if not (isinstance(name, str) and all(name.split("."))):
            raise BadInput(f"{name!r:.80} is not an argument's name, such as mass or motor.size.")
        if value and isinstance(value, dict) and holds_names(name, value):
            flat |= _dotted({f"{name}.{part}": item for part, item in value.items()}, holds_names)
        else:
            flat[name] = value
    return flat


def _holds_draws(name: str, table: Table) -> bool:
    return any(isinstance(item, dict) for item in table.values())


def _is_part_of_a_robot(name: str, table: Table) -> bool:
    return name.split(".")[0] in ("geom", "body") and name.count(".") < 2
