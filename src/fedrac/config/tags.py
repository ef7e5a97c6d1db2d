"""What a setting holds, marked in the schema so that no list of settings is kept by hand.

A setting without a tag stays with the coordinator.
"""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from operator import attrgetter
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel

from fedrac.config.base import fields_of


class Tag(Enum):
    CODE = auto()  # may be "module:name", or in Python the object itself
    PATH = auto()  # a file or folder, relative to the settings file
    SHARED = auto()  # sent to every site: numbers and fixed choices only
    SHARED_IF_USED = auto()  # sent only when off its default, as an older site does not know it


Kind = TypeVar("Kind")
Settings = TypeVar("Settings", bound=BaseModel)

Code = Annotated[Any, Tag.CODE]
PathText = Annotated[str | None, Tag.PATH]
Shared = Annotated[Kind, Tag.SHARED]
SharedIfUsed = Annotated[Kind, Tag.SHARED_IF_USED]


def tagged(schema: type[BaseModel], *tags: Tag) -> list[str]:
    """The dotted names of the settings that have any of `tags`."""
    fields = fields_of(schema).items()
    return [key for key, field in fields if any(tag in field.metadata for tag in tags)]


def values_of(settings: BaseModel, keys: Iterable[str]) -> dict[str, Any]:
    """Those of the dotted `keys` that have a value."""
    values = {key: attrgetter(key)(settings) for key in keys}
    return {key: value for key, value in values.items() if value is not None}


def tagged_values(settings: BaseModel, tag: Tag) -> dict[str, Any]:
    return values_of(settings, tagged(type(settings), tag))


def with_values(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """A copy with `values`, by their dotted names. They are not validated."""
    for key, value in values.items():
        name, _, rest = key.partition(".")
        inner = with_values(getattr(settings, name), {rest: value}) if rest else value
        settings = settings.model_copy(update={name: inner})
    return settings
