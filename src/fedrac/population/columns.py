"""Type a table's column by the environment's annotation, or else by what its cells look like."""

import json
import logging
import re
from collections import Counter
from contextlib import suppress
from numbers import Number
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from fedrac.population.cells import DecimalMark, apparent_value, from_json

log = logging.getLogger("fedrac")

LEADING_ZERO = re.compile(r"0\d+([.,]\d+)?")
NOTHING = ("", "none", "null")
FAILED_FORMULA = re.compile(r"#(N/A|[A-Z/0]+[!?])")


class BadCell(Exception):
    def __init__(self, row: int, column: str, problem: str) -> None:
        super().__init__(f"row {row}, column '{column:.80}': {problem}")


class LooseAnnotation(ValueError):
    """Python does not enforce annotations, and `mass: int = 1` often takes 1.5 very well."""


class Column:
    """With `codes`, a leading zero marks a column that has no annotation as text."""

    def __init__(self, name: str, rows: list[int], cells: list[str], annotation: Any, codes: bool):
        self.name, self.rows, self.cells, self.type = name, rows, cells, _adapter(annotation)
        self.distinct = list(dict.fromkeys(cells))
        if not self.type and codes and any(map(LEADING_ZERO.fullmatch, self.distinct)):
            self.type = TypeAdapter(str)
        first = max(self.distinct, key=bool)
        self.is_text = bool(self.type and _fits(self.type, first) and not _fits(self.type, 0.5))

    def values(self, mark: DecimalMark) -> list[Any]:
        values = []
        for row, text in zip(self.rows, self.cells, strict=True):
            try:
                values.append(
                    _typed(text, mark, self.type) if self.type else apparent_value(text, mark)
                )
            except LooseAnnotation as error:
                doubt = BadCell(row, self.name, f"'{text:.80}' {error}")
                log.warning(f"In the table, {doubt} The column is passed on as it looks.")
                self.type = None
                return self.values(mark)
            except ValueError as error:
                raise BadCell(row, self.name, f"'{text:.80}' {error}") from None
        return values if self.type else self._of_one_kind(values)

    def _of_one_kind(self, values: list[Any]) -> list[Any]:
        kinds = [float if type(value) is int else type(value) for value in values]
        counts = Counter(kinds)
        usual = max(counts, key=lambda kind: (counts[kind], kind is not str))
        for row, text, kind in zip(self.rows, self.cells, kinds, strict=True):
            if kind is not usual:
                other = self.cells[kinds.index(usual)]
                problem = f"'{text:.80}' is not the same kind of value as '{other:.80}'."
                raise BadCell(row, self.name, f"{problem} For text, annotate the argument as str.")
        return list(map(float, values)) if float in map(type, values) else values


def _adapter(annotation: Any) -> TypeAdapter[Any] | None:
    """None for an annotation that admits anything, or that pydantic does not know."""
    if annotation is Any or annotation is complex:  # which pydantic would take for text
        return None
    try:
        (adapter := TypeAdapter(annotation)).validate_python(object())
    except ValidationError:
        return adapter
    except (PydanticUserError, TypeError):
        kinds = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else ()
        numbers = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Number)]
        if str in kinds and not numbers:  # as `str | Sensor`. An array may still come as a list
            return TypeAdapter(str | list | None if NoneType in kinds else str | list)
    return None


def _fits(adapter: TypeAdapter[Any], value: Any) -> bool:
    with suppress(ValidationError):
        adapter.validate_json(json.dumps(value), strict=True)
        return True
    return False


def _typed(text: str, mark: DecimalMark, adapter: TypeAdapter[Any]) -> Any:
    """What the cell looks like if the annotation admits that, else its text, else a conversion."""
    is_text = bool(text) and not FAILED_FORMULA.fullmatch(text) and _fits(adapter, text)
    if not is_text and text.casefold() in NOTHING and _fits(adapter, None):
        return None
    try:
        value = from_json(text) if text.startswith("{") else apparent_value(text, mark)
    except ValueError:
        if not is_text:
            raise
        return text
    if is_text and (LEADING_ZERO.fullmatch(text) or not _fits(adapter, value)):
        return text
    try:
        converted = adapter.validate_json(json.dumps(value))
    except ValidationError as error:
        rule = error.errors()[0]["msg"].replace("Input", "it", 1)
        misfit = LooseAnnotation if type(value) in (int, float, list) else ValueError
        raise misfit(f"does not fit the argument's annotation: {rule}.") from None
    # A run stores its clients as JSON, so a tuple stays a list, and a path or an enum stays text.
    return from_json(json.dumps(converted)) if type(converted) in (bool, int, float) else value
