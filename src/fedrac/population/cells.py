"""Read a table's cells as numbers, booleans, lists or text, without guessing."""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

Cell = tuple[int, str]  # its row, and its text

BOOLEANS = {
    # A spreadsheet saves them in its own language.
    **dict.fromkeys(
        ["true", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"], True
    ),
    **dict.fromkeys(["false", "no", "falsch", "faux", "falso", "onwaar"], False),
}
MISSING = {"", "-", "na", "n/a", "nan", "null", "inf", "-inf", "infinity"}
EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234: a fraction, or thousands?
MEASUREMENT = re.compile(r"[$€£(]?\s*[+-]?\d[\d.,' ]*(\s*[%$€£)-]|\s*°\w*|\s+[^\W\d]\S*)")
SPACES = dict.fromkeys(map(ord, "\u00a0\u202f\u2009"), " ") | {ord("−"): "-"}


class BadCell(Exception):
    def __init__(self, row: int, column: str, problem: str) -> None:
        super().__init__(f"row {row}, column '{column}': {problem}")


def _number_pattern(mark: str, groupers: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{groupers}]\d{{3}})+)"
    return re.compile(rf"[+-]?({whole}(\{mark}\d*)?|\{mark}\d+)([eE][+-]?\d+)?", re.ASCII)


NUMBER = {".": _number_pattern(".", ", '’"), ",": _number_pattern(",", ". '’")}


def decimal_mark(cells: Iterable[Cell], delimiter: str) -> tuple[str, bool]:
    """The table's decimal mark, and whether a cell proves it or the delimiter only suggests it."""
    for _, text in cells:
        fits = [mark for mark in NUMBER if NUMBER[mark].fullmatch(text.translate(SPACES))]
        if len(fits) == 1:
            return fits[0], True
    return "," if delimiter == ";" else ".", False


def read_column(name: str, cells: list[Cell], mark: tuple[str, bool]) -> list[Any]:
    values = []
    for row, text in cells:
        try:
            values.append(_value(text, *mark))
        except ValueError as error:
            raise BadCell(row, name, str(error)) from None
    kinds = [float if type(value) is int else type(value) for value in values]
    usual = max(dict.fromkeys(kinds), key=lambda kind: (kinds.count(kind), kind is not str))
    for (row, text), kind in zip(cells, kinds, strict=True):
        if kind is not usual:
            other = cells[kinds.index(usual)][1]
            raise BadCell(row, name, f"'{text}' is not the same kind of value as '{other}'.")
    if any(isinstance(value, float) for value in values):
        return [float(value) for value in values]
    return values


def _value(text: str, mark: str, proven: bool) -> Any:
    figure = text.translate(SPACES)
    if text.casefold() in MISSING or re.fullmatch(r"#[A-Z/0]+[!?]?", text):
        raise ValueError(f"'{text}' is no value. Every client needs one in every column.")
    if text.casefold() in BOOLEANS:
        return BOOLEANS[text.casefold()]
    if text.startswith("["):
        return json.loads(text, parse_constant=_refuse)
    if EITHER_WAY.fullmatch(figure) and mark not in figure and not proven:
        raise ValueError(
            f"'{text}' could be a fraction or thousands. Write it as "
            f"{re.sub('[.,]', '', figure)} or {re.sub('[.,]', mark, figure)}0."
        )
    if NUMBER[mark].fullmatch(figure):
        return _number(figure, mark)
    if any(pattern.fullmatch(figure) for pattern in NUMBER.values()):
        raise ValueError(f"'{text}' does not use the decimal mark '{mark}', as other cells do.")
    if MEASUREMENT.fullmatch(figure):
        raise ValueError(f"'{text}' is not a plain number. Remove its unit or sign.")
    return text


def _number(figure: str, mark: str) -> int | float:
    bare = re.sub(rf"[^\deE+\-{mark}]", "", figure).replace(mark, ".")
    if not math.isfinite(float(bare)):
        _refuse(figure)
    return int(bare) if bare.lstrip("+-").isdigit() else float(bare)


def _refuse(figure: str) -> None:
    raise ValueError(f"'{figure}' is not a finite number.")
