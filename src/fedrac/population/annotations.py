"""Test values against the annotations of an environment's arguments, with pydantic."""

import json
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import PydanticUserError, TypeAdapter, ValidationError


def adapter_for(annotation: Any) -> TypeAdapter[Any] | None:
    """Return a validator, or None if the annotation admits anything or is unknown to pydantic."""
    if annotation is Any or annotation is complex:  # which pydantic would take for text
        return None
    try:
        adapter = TypeAdapter(annotation)
        adapter.validate_python(object())
    except ValidationError:
        return adapter
    except (PydanticUserError, TypeError):
        if is_text(annotation):  # as `str | Sensor`. An array may still come as a list
            is_optional = NoneType in alternatives(annotation)
            return TypeAdapter(str | list | None if is_optional else str | list)
    return None


def fits(adapter: TypeAdapter[Any], value: Any) -> bool:
    """Return whether `value` fits without any conversion."""
    return broken_rule(adapter, value, strict=True) is None


def broken_rule(adapter: TypeAdapter[Any], value: Any, strict: bool) -> str | None:
    """Return why `value` does not fit, such as "it should be 1 or 3", or None if it does."""
    try:
        adapter.validate_json(json.dumps(value), strict=strict)
    except ValidationError as error:
        problem = error.errors()[0]
        return problem["msg"].replace("Input", "it", 1)
    return None


def alternatives(annotation: Any) -> list[Any]:
    """Return the members of a union, or else the annotation alone, without `Annotated`."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [kind for member in get_args(annotation) for kind in alternatives(member)]
    return [annotation]


def choices_of(annotation: Any) -> list[Any]:
    """Return the values that any `Literal` or `Enum` in the annotation lists."""
    choices: list[Any] = []
    for kind in alternatives(annotation):
        if get_origin(kind) is Literal:
            choices += get_args(kind)
        elif isinstance(kind, type) and issubclass(kind, Enum):
            choices += kind
    return [choice.value if isinstance(choice, Enum) else choice for choice in choices]


def is_text(annotation: Any) -> bool:
    """Return whether the annotation admits text and no numbers."""
    kinds = [*alternatives(annotation), *map(type, choices_of(annotation))]
    classes = [kind for kind in kinds if isinstance(kind, type)]
    admits_text = any(issubclass(kind, str | PurePath) for kind in classes)
    return admits_text and not any(issubclass(kind, Number) for kind in classes)
