"""Read a study's file: a run's settings, plus the [study] table that varies them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from fedrac.config import Config, Source, load_config
from fedrac.config.base import Positive, Section, explained, plain
from fedrac.config.derived import FIRST_LEARNER
from fedrac.config.layers import KWARGS, Table, merge_tables, nested
from fedrac.config.sources import anchored, build_config, is_from_before_adaptive, read_settings
from fedrac.core.errors import BadInput, nearest
from fedrac.presets import STUDIES, preset_names

MAX_SEEDS = 1000
MAX_NAME = 80
ARMS = "arms"  # the axis of the named arms, beside the grid's keys
MEASURES = {
    "final": "Final return",
    "area": "Area under the curve",
    "worst": "Worst client",
    "median": "Median client",
    "failing": "Share that fail",
}
JUDGED_BY_DEFAULT = ["final", "area", "worst"]

StudySource = Source | Mapping[str, Any]


class Reporting(Section):
    """The part of the [study] table that changes no run, but how the runs are written up."""

    primary: Literal["final", "area", "worst", "median", "failing"] | None = None
    """The one measure that gets verdicts. Without it, `final`, `area` and `worst` all do."""
    margin: Positive | None = None
    """The margin of equivalence, in the primary measure's units."""
    fail_below: float | None = None
    """A client whose last return is below this counts as failing."""
    figure_width: Annotated[float, Field(ge=3, le=20)] | None = None
    """In inches."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.margin and not self.primary:
            raise ValueError('a margin is in the units of one measure. Add primary = "final".')
        if self.primary == "failing" and self.fail_below is None:
            raise ValueError("primary is 'failing', so set fail_below to the return that passes.")
        return self

    @property
    def measures(self) -> list[str]:
        return [name for name in MEASURES if name != "failing" or self.fail_below is not None]

    @property
    def judged(self) -> list[str]:
        return [self.primary] if self.primary else JUDGED_BY_DEFAULT

    @property
    def compared(self) -> list[str]:
        return self.measures if self.primary else self.judged


class Design(Reporting):
    """The design of [a study](studies.md)."""

    seeds: Any = 5
    """A count, from the file's `seed` onward, or a list."""
    grid: dict[str, Any] = Field(default_factory=dict)
    """A list of values for any dotted setting."""
    arms: list[dict[str, Any]] = Field(default_factory=list)
    """Tables of settings, each with a `name`."""
    references: list[Literal["alone", "pooled"]] = Field(default_factory=list)
    """Arms that do not federate."""
    compare: str | None = None
    """The axis of the differences: a key of the grid, or `"arms"`. The update order comes first."""
    baseline: Any = None
    """The value or the arm that the others are compared with, if not the first."""
    vary_population: bool = False
    """Draw other clients for each seed."""
    rerun_stale: bool = False
    """Run again what other versions of fedrac or its libraries made."""

    @field_validator("seeds")
    @classmethod
    def _is_count_or_list(cls, seeds: Any) -> Any:
        listed = isinstance(seeds, list)
        if not all(type(n) is int and 0 <= n < 2**63 for n in (seeds if listed else [seeds])):
            raise ValueError("give a count such as 5, or a list of seeds such as [0, 1, 2].")
        if not 1 <= (len(seeds) if listed else seeds) <= MAX_SEEDS:
            raise ValueError(f"a study takes 1 to {MAX_SEEDS:,} seeds.")
        if listed and len(set(seeds)) < len(seeds):
            raise ValueError("a seed is in the list twice.")
        return seeds

    @field_validator("grid")
    @classmethod
    def _holds_lists(cls, grid: Table) -> Table:
        for key, values in grid.items():
            if not (isinstance(values, list) and values):
                raise ValueError(f"'{key}' needs a list of the values to try, not {values!r:.80}.")
        return grid

    @field_validator("arms")
    @classmethod
    def _are_named(cls, arms: list[Table]) -> list[Table]:
        names = [arm.get("name") for arm in arms]
        for number, name in enumerate(names, start=1):
            if not (isinstance(name, str) and name.strip() and len(name) <= MAX_NAME):
                raise ValueError(f'arm {number} needs name = "…", of 1 to {MAX_NAME} characters.')
            if names.count(name) > 1:
                raise ValueError(f"two arms are named '{name}'.")
        return [assignments(arm) for arm in arms]


class _StudyFile(Section):
    """Puts `study.` before the keys in messages."""

    study: Design


@dataclass(frozen=True)
class Spec:
    """A study as its user has described it."""

    name: str
    home: Path  # the paths in arms and in the grid are relative to it
    settings: Table | Config  # what every run is given
    overrides: Table  # dotted, and above all else
    design: Design

    def config(self, changes: Table) -> Config:
        """Return the settings that every run has, with an arm's dotted `changes`."""
        if not isinstance(self.settings, Config):
            return build_config(self.settings, changes)
        if "preset" in changes:
            raise BadInput("A Config has its preset laid in already. To vary that, give a dict.")
        return load_config(self.settings, changes)


def read_spec(source: StudySource, overrides: Mapping[str, Any] | None = None) -> Spec:
    """Return the study that a preset, a file, a dict or a Config describes."""
    name, home, settings = _read_source(source)
    above = nested(plain(overrides or {}))
    own = {} if isinstance(settings, Config) else settings
    if misplaced := own.keys() & Design.model_fields.keys():
        key = min(misplaced)
        raise BadInput(f"Unknown setting '{key}'. Did you mean 'study.{key}'?")
    tables = [layer.pop("study", {}) for layer in (own, above)]
    if not all(isinstance(t, dict) and isinstance(t.get("grid", {}), dict) for t in tables):
        raise BadInput("study and study.grid should be tables, as in [study] and [study.grid].")
    grid = dotted(tables[0].get("grid", {})) | dotted(tables[1].get("grid", {}))
    try:
        design = _StudyFile(study=tables[0] | tables[1] | {"grid": grid}).study
    except ValidationError as error:
        raise explained(error, _StudyFile) from None
    spec = Spec(name, home, settings, assignments(above), design)
    _check_overlaps(spec)
    return spec


def with_stored_learner(spec: Spec, runs: Path) -> Spec:
    """Return `spec`, with plain PPO by default if the folder `runs` began when that was so."""
    if not any(map(is_from_before_adaptive, runs.glob("*/config.toml"))):
        return spec
    if isinstance(spec.settings, Config):
        return replace(spec, settings=Config(**merge_tables(FIRST_LEARNER, plain(spec.settings))))
    return replace(spec, settings=merge_tables(FIRST_LEARNER, spec.settings))


def dotted(table: Mapping[str, Any], prefix: str = "", kept_whole: tuple[str, ...] = ()) -> Table:
    """Turn {"ppo": {"steps": 64}} into {"ppo.steps": 64}, but for names in `kept_whole`."""
    flat: Table = {}
    for key, value in table.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict) and value and not name.startswith(kept_whole):
            flat |= dotted(value, f"{name}.", kept_whole)
        else:
            flat[name] = value
    return flat


def assignments(table: Mapping[str, Any]) -> Table:
    """Return a table as --set would give it: an argument's table replaces the whole of it."""
    return dotted(table, kept_whole=(KWARGS,))


def _read_source(source: StudySource) -> tuple[str, Path, Table | Config]:
    """Return the study's name, the folder that its paths start from, and its settings."""
    if isinstance(source, Config):
        return source.preset or "study", Path(), source
    if isinstance(source, Mapping):
        return "study", Path(), anchored(nested(plain(source)), Path())
    if not isinstance(source, str | os.PathLike):
        raise BadInput(f"A study is a preset, a file, a dict or a Config, not {source!r:.80}.")
    if source in preset_names(STUDIES):
        return str(source), Path(), read_settings(STUDIES / f"{source}.toml")
    if source in preset_names():
        return str(source), Path(), {"preset": source}
    path = Path(source)
    if path.is_dir():
        raise BadInput(f"{path} is a folder. Give the study's file, and its folder after --out.")
    if not path.exists():
        hint = "" if path.suffix else f" {nearest(source, preset_names(STUDIES) + preset_names())}"
        raise BadInput(f"There is no preset or file '{source}'.{hint}")
    return path.stem, path.parent, read_settings(path)


def _check_overlaps(spec: Spec) -> None:
    """Refuse a setting that would hide a value of the grid, and so falsify a label."""
    grid = spec.design.grid
    arms = spec.design.arms
    if any("seed" in table for table in (grid, *arms)):
        raise BadInput("Arms share their seeds. Set study.seeds, and not seed in a grid or an arm.")
    for key in grid:
        if key in spec.overrides:
            raise BadInput(f"The grid varies {key}. To change its values, set study.grid.{key}.")
        for arm in arms:
            if key in arm:
                raise BadInput(f"{key} is both in study.grid and in arm '{arm['name']}'. Keep one.")
