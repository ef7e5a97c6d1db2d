"""What a setting holds, marked in the schema so that no list of settings is kept by hand.

A setting without a tag stays with the coordinator.
"""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from operator import attrgetter
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel

from fedrac.config.base import fields_of
from fedrac.core.plugins import UNNAMED


class Tag(Enum):
    """What a setting holds."""

    CODE = auto()  # may be "module:name", or in Python the object itself
    PATH = auto()  # a file or folder, relative to the settings file
    SHARED = auto()  # sent to every site: never anything that names code or a file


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


def tagged(schema: type[BaseModel], *tags: Tag) -> list[str]:
    """Return the dotted names of the settings that have any of `tags`."""
    fields = fields_of(schema).items()
    return [key for key, field in fields if any(tag in field.metadata for tag in tags)]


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
