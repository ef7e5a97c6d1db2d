"""Dotted names, such as "motor.resistance", for the parts of a nested argument."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from fedrac.core.errors import BadInput


def parts_of(arguments: Mapping[str, Any]) -> Iterator[str]:
    """The dotted name of every value that is not a table itself."""
    for name, value in arguments.items():
        inner = parts_of(value) if isinstance(value, Mapping) else ()
        yield from [f"{name}.{part}" for part in inner] or [name]


def wholes_of(name: str) -> list[str]:
    """For "a.b.c": "a", "a.b" and "a.b.c"."""
    parts = name.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]


def with_part(whole: Any, place: str, name: str, value: Any) -> Any:
    """A copy of `whole`, whose own name is `place`, with `value` as its part `name`.

    `whole` is a table, a list, a dataclass, a pydantic model, or None for an empty table.
    """
    if name == place:
        return value
    rest = name.removeprefix(f"{place}.")
    part = rest if isinstance(whole, Mapping) and rest in whole else rest.partition(".")[0]

    def changed(inner: Any) -> Any:
        return with_part(inner, f"{place}.{part}", name, value)

    if whole is None or isinstance(whole, Mapping):
        return {**(whole or {}), part: changed((whole or {}).get(part))}
    if isinstance(whole, list | tuple) and part in map(str, range(len(whole))):
        return [changed(item) if str(n) == part else item for n, item in enumerate(whole)]
    if isinstance(whole, BaseModel) and part in type(whole).model_fields:
        return whole.model_copy(update={part: changed(getattr(whole, part))})
    if not isinstance(whole, type) and part in getattr(whole, "__dataclass_fields__", ()):
        return dataclasses.replace(whole, **{part: changed(getattr(whole, part))})
    raise BadInput(
        f"'{name}' cannot be set: {place} is {whole!r:.80}, which has no part '{part}'. "
        f"Name one of its parts, or set the whole of {place}."
    )
