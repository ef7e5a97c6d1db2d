"""Which values `population.context` takes in a population, and in each of its clients."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from fedrac.config import Config, Population
from fedrac.config.checks import refusal
from fedrac.config.layers import parents_of, parts_of
from fedrac.config.population import Draw
from fedrac.core.errors import BadInput, nearest
from fedrac.core.spaces.context import Context
from fedrac.core.spaces.observations import Description
from fedrac.population.clients import MAP, Params, shown

MAX_CATEGORIES = 1000
DECADE = 10


def describe_context(population: Population, clients: Sequence[Params]) -> list[Description]:
    """Return each parameter's range or its categories, as `Spaces.context` holds them.

    Raises BadInput if a client is far outside a stated range, or two categories look like one.
    """
    described = [
        _described(name, range_of(name, population, clients)) for name in population.context
    ]
    for each in described:
        if clients and "similar-categories" not in population.allow:
            _check_categories(each["name"], each.get("categories", []))
        if each["name"] in population.context_ranges:
            _check_stated_range(population, Context([each]), clients)
    return described


def _check_categories(name: str, categories: Sequence[Any]) -> None:
    """Refuse two texts that differ only in letter case or spaces."""
    spellings: dict[str, str] = {}
    for text in categories:
        if not isinstance(text, str):
            continue
        key = "".join(unicodedata.normalize("NFC", text).casefold().split())
        other = spellings.setdefault(key, text)
        if other != text:
            raise refusal(
                "similar-categories",
                f"In the context '{name}', {other!r:.80} and {text!r:.80} differ only in letter "
                "case or spaces, but would be two categories. Spell them alike.",
            )


def _check_stated_range(
    population: Population, context: Context, clients: Sequence[Params]
) -> None:
    [name] = context.names
    for params in clients:
        arguments = population.kwargs | params
        if _has_part(arguments, name):  # a site keeps its own value to itself
            check_context(population, context, context_values([name], arguments))


def check_context(population: Population, context: Context, values: Params) -> None:
    """Raise BadInput if the policy cannot be told a client's `values`."""
    context.read(values)
    if "context-range" not in population.allow:
        try:
            context.check(values)
        except BadInput as error:
            raise refusal("context-range", str(error)) from None


def range_of(name: str, population: Population, clients: Sequence[Params]) -> Draw:
    """Return the range that the settings state, or else the values that `clients` have."""
    if name in population.context_ranges:
        return population.context_ranges[name]
    if name in population.vary and not population.vary[name].values:
        return population.vary[name]
    values = (context_values([name], population.kwargs | params)[name] for params in clients)
    return Draw(values=list({repr(value): value for value in values}.values()))


def context_values(names: Sequence[str], arguments: Params) -> Params:
    """Return one client's context. A dotted name may be a part of one of its `arguments`."""
    values = {}
    for name in names:
        try:
            value = _part(arguments, name)
        except LookupError:
            hint = nearest(name, parts_of(arguments)) if arguments else ""
            raise BadInput(
                f"The context '{name}' has no value in population.vary, population.kwargs or "
                f"the table. {hint}".rstrip()
            ) from None
        values[name] = shown(name, value) if name == MAP else value  # a map's folder may move
    return values


def context_of(config: Config, names: Sequence[str], params: Params) -> Params:
    """Return the context of the client with these `params`, or of the site in `config`."""
    return context_values(names, config.population.kwargs | params | (config.site.context or {}))


def own_context(names: Sequence[str], kwargs: Params, flagged: Params) -> Params:
    """Return a site's context, from its environment's `kwargs` and from its --context."""
    if unused := sorted(flagged.keys() - set(names)):
        hint = nearest(unused[0], names) if names else "It has no context."
        raise BadInput(f"--context: the policy is not told '{unused[0]}'. {hint}")
    for name in names:
        if not _has_part(kwargs | flagged, name):
            raise BadInput(
                f"The policy is told each site's '{name}'. Add --kwarg {name}=VALUE or, if the "
                f"environment does not take it, --context {name}=VALUE."
            )
    return context_values(names, kwargs | flagged)


def _has_part(arguments: Params, name: str) -> bool:
    try:
        _part(arguments, name)
    except LookupError:
        return False
    return True


def _part(parent: Any, name: str) -> Any:
    if isinstance(parent, list):
        parent = {str(index): item for index, item in enumerate(parent)}
    if not isinstance(parent, Mapping):
        raise LookupError(name)
    for start in reversed(parents_of(name)):
        if start in parent:
            return parent[start] if start == name else _part(parent[start], name[len(start) + 1 :])
    raise LookupError(name)


def _described(name: str, draw: Draw) -> Description:
    if ends := draw.uniform or draw.evenly_spaced or draw.log_uniform:
        return {"name": name, "low": ends[0], "high": ends[1], "log": bool(draw.log_uniform)}
    values = draw.values or []
    if all(isinstance(value, int | float) and not isinstance(value, bool) for value in values):
        low = float(min(values))
        high = float(max(values))
        return {"name": name, "low": low, "high": high, "log": _spans_decades(values)}
    if odd := [value for value in values if not isinstance(value, str | bool)]:
        raise BadInput(
            f"The context '{name}' should be all numbers, or all text and booleans, but it holds "
            f'{odd[0]!r:.80}. Of a list or a table, name a part, as in "{name}.0".'
        )
    if len(values) > MAX_CATEGORIES:
        raise BadInput(
            f"The context '{name}' has {len(values):,} categories, and the limit is "
            f"{MAX_CATEGORIES:,}. Name what clients have in common, such as their model."
        )
    return {"name": name, "categories": sorted(set(values), key=repr)}


def _spans_decades(values: Sequence[float]) -> bool:
    """Return whether the values are more evenly spread on a logarithmic scale."""
    low = min(values)
    middle = median(values)
    high = max(values)
    if not 0 < DECADE * low <= high:
        return False
    linear = (middle - low) / (high - low)
    logarithmic = math.log(middle / low, high / low)
    return abs(logarithmic - 0.5) < abs(linear - 0.5)
