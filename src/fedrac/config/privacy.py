"""The [privacy] table, and the settings that would undo it."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from fedrac.config.base import Positive, Section, Shared, off_default
from fedrac.config.layers import Table

ONE_BY_ONE = "it needs each client's own update or scores"
CARRIED_OVER = "it reads each client's own update, and carries a part of that into later rounds"
# Both protections refuse any of these that is off its default.
UNPROTECTED = {
    "federation.mode": "it does not federate",
    "federation.aggregator": ONE_BY_ONE,
    "federation.statistics": "it keeps each client's own moments",
    "federation.compression": CARRIED_OVER,
    "federation.codec": CARRIED_OVER,
    "federation.staleness": "it counts a client's update apart from those of its round",
    "population.speeds": "it is for studies of federation.staleness",
    "diagnostics.every": ONE_BY_ONE,
    "analysis.learner": "it is for the theory",
}
UNSUMMED = {"population.holdout": ONE_BY_ONE}
NOISELESS_SCORES = "the scores that would choose the last round have no noise"
UNCOVERED = {
    "federation.start": "the imitation is not protected. Use start_from",
    "evaluation.patience": NOISELESS_SCORES,
    "evaluation.target": NOISELESS_SCORES,
}


class Privacy(Section):
    """[Two protections](privacy.md), of which a run can have one."""

    epsilon: Annotated[float, Field(ge=0.01, le=100)] | None = None
    """Turns differential privacy on, with this budget. `false` turns a preset's off."""
    delta: Annotated[float, Field(ge=1e-12, le=0.1)] = 1e-5
    """Keep it well under one over the number of clients."""
    clip: Positive = 0.1
    """The longest change that counts, for one network of one client in one exchange."""
    secure_aggregation: Shared[bool] = False
    """Let the coordinator see only sums."""

    @property
    def name(self) -> str | None:
        """Return the setting that turns a protection on, or None."""
        if self.epsilon:
            return "privacy.epsilon"
        return "privacy.secure_aggregation" if self.secure_aggregation else None

    @model_validator(mode="before")
    @classmethod
    def _false_is_off(cls, table: Any) -> Any:
        """Take `epsilon = false` for no differential privacy, as TOML has no null."""
        if isinstance(table, dict) and table.get("epsilon") is False:
            return {key: table[key] for key in table.keys() - {"epsilon", "delta", "clip"}}
        return table

    @model_validator(mode="after")
    def _is_one_or_the_other(self) -> Self:
        if self.epsilon and self.secure_aggregation:
            raise ValueError(
                "epsilon and secure_aggregation do not combine. Under masks the coordinator could "
                "not enforce the clip, and a round that is too small to be masked would fail, "
                "which shows who took part. Choose one."
            )
        if not self.epsilon and (unused := off_default(self, ["delta", "clip"])):
            raise ValueError(
                f"{min(unused)} does nothing without epsilon, which turns on the noise."
            )
        return self


def conflicts(config: Any) -> Iterator[str]:
    """Yield each setting of a Config that its protection cannot work with, and why."""
    privacy = config.privacy
    population = config.population
    refused = UNPROTECTED | (UNCOVERED if privacy.epsilon else UNSUMMED)
    for key, value in off_default(config, refused).items():
        yield f"{key} = {value!r}: {refused[key]}"
    if config.selection != "uniform":
        yield f"federation.selection = {config.selection!r}: {ONE_BY_ONE}"
    if config.federation.strategy == "scaffold":
        yield "federation.strategy = 'scaffold': the coordinator keeps each client's own correction"
    if not privacy.epsilon:
        if config.starts_from == "logs" and "missing-logs" in population.allow:
            yield "population.allow = ['missing-logs']: a group's sum needs each member's log"
        return
    for name in population.context:
        draw = population.context_ranges.get(name) or population.vary.get(name)
        if name not in population.context_ranges and (draw is None or draw.values):
            yield (
                f"the context '{name}': its range would come from the clients' own values. "
                f"State it in population.context_ranges.{name}"
            )


def yielding_to_privacy(preset: Table, *above: Table) -> Table:
    """Return `preset` with uniform selection, if a layer `above` it turns a protection on."""
    tables = [layer["privacy"] for layer in above if isinstance(layer.get("privacy"), dict)]
    if not any(table.get("epsilon") or table.get("secure_aggregation") for table in tables):
        return preset
    return preset | {"federation": preset.get("federation", {}) | {"selection": "uniform"}}
