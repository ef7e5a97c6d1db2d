"""Expand a study's design into its arms, each with whole and valid settings."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedrac.config import Config
from fedrac.config.base import off_default, with_values
from fedrac.config.federation import FEDERATED_ONLY
from fedrac.config.layers import Table, nested
from fedrac.config.sources import anchored
from fedrac.core.errors import BadInput
from fedrac.core.terminal import escape_controls
from fedrac.runs.resolve import resolve
from fedrac.study.identity import changed_settings, contents_of, digest, settings_of
from fedrac.study.spec import ARMS, Spec, assignments

MAX_ARMS = 200
SELF_EXPLAINING = (ARMS, "preset", "federation.order", "federation.strategy", "federation.mode")

Place = dict[str, str]  # a value, as text, on each axis of the study


@dataclass(frozen=True)
class Variant:
    """An arm before it has runs."""

    place: Place
    changes: Table  # dotted, over the file's settings
    config: Config
    contents: dict[str, list[str]]
    population: str  # equal for arms that train and are scored on the same clients

    @property
    def identity(self) -> str:
        return digest([changed_settings(self.config), self.contents])

    def on_seed(self, seed: int, vary_population: bool) -> Config:
        own = population_seed(self.config.population.seed, seed, vary_population)
        values: dict[str, Any] = {"seed": seed, "population.seed": own}
        if not off_default(self.config, ["evaluation.references"]):
            values["evaluation.references"] = ["controller"]  # its arms are each other's references
        return with_values(self.config, values)


def population_seed(first: int, seed: int, varies: bool) -> int:
    return (first + seed) % 2**63 if varies else first


def expand(spec: Spec) -> list[Variant]:
    """Return every named arm at every point of the grid."""
    grid = spec.design.grid
    named = spec.design.arms or [{}]
    if (count := len(named) * math.prod(map(len, grid.values()))) > MAX_ARMS:
        raise BadInput(f"The study has {count:,} arms, and the limit is {MAX_ARMS}.")
    variants: dict[str, Variant] = {}
    axes = [zip(texts_of(values), values, strict=True) for values in grid.values()]
    for arm, *point in itertools.product(named, *axes):
        place = {ARMS: arm["name"]} if arm else {}
        own = {k: arm[k] for k in arm if k != "name"}
        for key, (text, value) in zip(grid, point, strict=True):
            place[key] = text
            own[key] = value
        changes = assignments(anchored(nested(own), spec.home))
        variant = variant_of(spec, place, changes | spec.overrides)
        if (twin := variants.setdefault(variant.identity, variant)) is not variant:
            raise BadInput(
                f"The arms '{label(twin.place)}' and '{label(place)}' have the same settings, "
                "so they would give the same results. Keep one."
            )
    return list(variants.values())


def reference_to(spec: Spec, variant: Variant, mode: str) -> Variant:
    """Return an arm with the same settings and seeds as `variant`, but no federation."""
    changes = FEDERATED_ONLY | {"federation.mode": mode, "federation.statistics": "shared"}
    changes |= {"privacy.epsilon": False, "privacy.secure_aggregation": False}
    if variant.config.federation.order == "two-stage":
        changes["federation.order"] = "actor-first"
    return variant_of(spec, {ARMS: mode}, variant.changes | changes)


def texts_of(values: Sequence[Any]) -> list[str]:
    """Return a distinct label for each value. Two lambdas have one name, so one gets a number."""
    texts = list(map(as_text, values))
    return [
        f"{text} ({earlier + 1})" if (earlier := texts[:place].count(text)) else text
        for place, text in enumerate(texts)
    ]


def as_text(value: Any) -> str:
    """Return a setting's value as it appears in a label."""
    if isinstance(value, str):
        return value
    if isinstance(value, partial):
        bound = [f"{name}={as_text(item)}" for name, item in value.keywords.items()]
        return f"{as_text(value.func)}({', '.join([*map(as_text, value.args), *bound])})"
    if callable(value):
        return getattr(value, "__name__", type(value).__name__).strip("<>")
    is_integer = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    return json.dumps(int(value) if is_integer else value, default=str, ensure_ascii=False)


def label(place: Place, axes: Sequence[str] | None = None) -> str:
    """Return a label such as "actor-first, gae_lambda=0.5", from the given axes or from all."""
    tails = [axis.rpartition(".")[2] for axis in place]
    parts = [
        value if axis in SELF_EXPLAINING else f"{tail if tails.count(tail) == 1 else axis}={value}"
        for (axis, value), tail in zip(place.items(), tails, strict=True)
        if axes is None or axis in axes
    ]
    return escape_controls(", ".join(parts))


def variant_of(spec: Spec, place: Place, changes: Table) -> Variant:
    """Return the arm at `place`, with its settings resolved, or raise BadInput."""
    try:
        config, clients = resolve(spec.config(changes))
        if not (config.evaluation.every and config.federation.rounds):
            key = "federation.rounds" if config.evaluation.every else "evaluation.every"
            raise BadInput(f"A study compares evaluations, so {key} cannot be 0.")
        contents = contents_of(config, clients)
    except BadInput as error:
        raise BadInput(in_arm(label(place), error)) from None
    env = settings_of(config).get("population.env"), contents.get("env")
    population = digest([env, config.population.kwargs, clients])
    return Variant(place, changes, config, contents, population)


def in_arm(name: str, problem: object) -> str:
    return f"In the arm '{name}': {problem}" if name else str(problem)
