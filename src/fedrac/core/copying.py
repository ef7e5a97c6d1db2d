"""A quick `dataclasses.replace`, for what is copied for each client in each exchange.

With the standard one, a round of 32 exchanges takes a tenth longer.
"""

from typing import Any, TypeVar

Record = TypeVar("Record")


def changed(record: Record, **changes: Any) -> Record:
    """Return a copy with `changes`. It skips a frozen dataclass's slow `__init__`."""
    copy = object.__new__(type(record))
    old = vars(record)
    new = vars(copy)
    for name in record.__dataclass_fields__:  # type: ignore[attr-defined]
        new[name] = old[name]  # and no cached property
    new.update(changes)
    return copy
