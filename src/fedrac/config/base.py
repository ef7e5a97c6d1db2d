"""What all settings share: strict types, limits, tags, and errors that name the cure.

A tag in the schema says what a setting holds, so that no list of settings is kept by hand. A
setting without one stays with the coordinator.
"""

import ast
import os
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from operator import attrgetter
from typing import Annotated, Any, TypeVar, get_args

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from fedrac.core.documents import MAX_DEPTH, MAX_DIGITS, too_deep, too_long
from fedrac.core.errors import BadInput, nearest
from fedrac.core.plugins import UNNAMED

MAX_CLIENTS = 100_000

Seed = Annotated[int, Field(ge=0, lt=2**63)]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Period = Annotated[int, Field(ge=0, le=1_000_000)]  # in rounds; 0 is never
Clients = Annotated[int, Field(ge=1, le=MAX_CLIENTS)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Amount = Annotated[float, Field(ge=0, le=1e12)]
Positive = Annotated[float, Field(gt=0, le=1e12)]
Range = Annotated[list[float], Field(min_length=2, max_length=2)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


def plain(value: Any, depth: int = 0) -> Any:
    """Convert tuples, paths, NumPy values and sections to the types that TOML has."""
    if depth > MAX_DEPTH:
        raise too_deep()
    match value:
        case BaseModel():
            return plain({name: getattr(value, name) for name in value.model_fields_set}, depth)
        case Mapping():
            return {k: plain(item, depth + 1 + str(k).count(".")) for k, item in value.items()}
        case list() | tuple() | range():
            return [plain(item, depth + 1) for item in value]
        case int() if abs(value) >= 10**MAX_DIGITS:
            raise too_long()
        case np.ndarray() | np.generic():
            return value.tolist()
        case os.PathLike():
            return os.fspath(value)
    return value


def explained(error: ValidationError, schema: type[BaseModel]) -> BadInput:
    return BadInput("\n".join(_explain(problem, schema) for problem in error.errors()[:5]))


def fields_of(schema: type[BaseModel]) -> dict[str, FieldInfo]:
    """Return every setting's field, by its dotted name."""
    fields: dict[str, FieldInfo] = {}
    for name, field in schema.model_fields.items():
        kind = (get_args(field.annotation) or [field.annotation])[0]
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            fields |= {f"{name}.{key}": inner for key, inner in fields_of(kind).items()}
        elif not field.exclude:
            fields[name] = field
    return fields


def _explain(problem: ErrorDetails, schema: type[BaseModel]) -> str:
    key = ".".join(map(str, problem["loc"]))
    given = repr(problem["input"])[:80]
    match problem["type"]:
        case "extra_forbidden":
            return f"Unknown setting '{key}'. {_nearest_key(key, settings_in(schema))}"
        case "literal_error":
            choices = ast.literal_eval(f"[{problem['ctx']['expected'].replace(' or ', ', ')}]")
            return f"{key} cannot be {given}. {nearest(problem['input'], map(str, choices))}"
        case "value_error":
            error = problem["ctx"]["error"]
            return f"{key}: {error}" if key else str(error)
        case "model_type" | "dict_type":
            return f"{key} should be a table of settings, not {given}."
        case "missing":
            return f"{key} is missing."
    return f"{key} is {given}, but {problem['msg'].replace('Input', 'it').lower()}."


def _nearest_key(key: str, keys: list[str]) -> str:
    section, _, name = key.rpartition(".")
    misplaced = [known for known in keys if known.rpartition(".")[2] == name]
    if misplaced:
        return nearest(misplaced[0], misplaced)
    start = f"{section}." if section else ""
    siblings = (
        known.removeprefix(start).split(".")[0] for known in keys if known.startswith(start)
    )
    return nearest(name, siblings).replace("mean '", f"mean '{start}")


class Tag(Enum):
    """What a setting holds."""

    CODE = auto()  # may be "module:name", or in Python the object itself
    PATH = auto()  # a file or folder, relative to the settings file
    SHARED = auto()  # sent to every site: never anything that names code or a file
    COMMON = auto()  # most users need it. The reference marks the others as advanced
    KEPT = auto()  # no setting, but a fact that fedrac keeps in a stored config.toml


def function_or_none(code: Any) -> Any:
    """Return a setting that gives a function. For "" it is None, as TOML has no null."""
    if code and not (callable(code) or names_a_class(code)):
        raise ValueError('give "module:callable", or in Python the function itself.')
    return code or None


def names_a_class(value: Any) -> bool:
    """Return whether `value` is a class, or text that stands for one."""
    return isinstance(value, type) or (
        isinstance(value, str) and (":" in value or value == UNNAMED)
    )


def _class_or_none(value: Any) -> Any:
    if value and not names_a_class(value):
        raise ValueError(f'give "module:Name", or in Python the class itself, not {value!r:.80}.')
    return value or None  # "" clears it, as TOML has no null


Kind = TypeVar("Kind")
Settings = TypeVar("Settings", bound=BaseModel)

Code = Annotated[Any, Tag.CODE]
Class = Annotated[Any, Tag.CODE, AfterValidator(_class_or_none)]
PathText = Annotated[str | None, Tag.PATH]
Shared = Annotated[Kind, Tag.SHARED]
Common = Annotated[Kind, Tag.COMMON]
Kept = Annotated[Kind, Tag.KEPT]


def tagged(schema: type[BaseModel], *tags: Tag) -> list[str]:
    """Return the dotted names of the settings that have any of `tags`."""
    fields = fields_of(schema).items()
    return [key for key, field in fields if any(tag in field.metadata for tag in tags)]


def settings_in(schema: type[BaseModel]) -> list[str]:
    """Return the dotted names of all that a user may set."""
    kept = tagged(schema, Tag.KEPT)
    return [key for key in fields_of(schema) if key not in kept]


def values_of(settings: BaseModel, keys: Iterable[str]) -> dict[str, Any]:
    """Return the value of each of the dotted `keys` that has one."""
    values = {key: attrgetter(key)(settings) for key in keys}
    return {key: value for key, value in values.items() if value is not None}


def off_default(settings: BaseModel, keys: Iterable[str]) -> dict[str, Any]:
    """Return the value of each of the dotted `keys` that differs from its default."""
    fields = fields_of(type(settings))
    return {key: x for key, x in values_of(settings, keys).items() if x != fields[key].default}


def tagged_values(settings: BaseModel, tag: Tag) -> dict[str, Any]:
    return values_of(settings, tagged(type(settings), tag))


def with_values(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """Return a copy with `values`, by their dotted names. They are not validated."""
    for key, value in values.items():
        name, _, rest = key.partition(".")
        inner = with_values(getattr(settings, name), {rest: value}) if rest else value
        settings = settings.model_copy(update={name: inner})
    return settings
