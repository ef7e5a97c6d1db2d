"""Read a table's cells and columns, by the environment's annotations or else by their looks."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from fedrac.config.checks import Check, refusal
from fedrac.core.documents import MAX_DEPTH, parse_json
from fedrac.population.annotations import adapter_for, broken_rule, choices_of, fits

BOOLEANS = {
    # A spreadsheet saves them in its own language.
    **dict.fromkeys(
        ["true", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"], True
    ),
    **dict.fromkeys(["false", "no", "falsch", "faux", "falso", "onwaar"], False),
}
MISSING = re.compile(r"|(?i:-|n/?a|nan|null|-?inf|infinity)|#[A-Z/0]+[!?]?")
EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234: a fraction, or thousands?
MEASUREMENT = re.compile(r"[$€£(]?\s*[+-]?\d[\d.,' ]{0,99}(\s*[%$€£)-]|\s*°\w*|\s+[^\W\d]\S*)")
SPACES = dict.fromkeys(map(ord, "\u00a0\u202f\u2009"), " ") | {ord("−"): "-"}
NUMBER = {
    mark: re.compile(
        rf"[+-]?((\d+|[1-9]\d{{0,2}}([{other} '’]\d{{3}})+)(\{mark}\d*)?|\{mark}\d+)"
        r"([eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}


LEADING_ZERO = re.compile(r"0\d+([.,]\d+)?")
NOTHING = ("", "none", "null")
FAILED_FORMULA = re.compile(r"#(N/A|[A-Z/0]+[!?])")


class DecimalMark(NamedTuple):
    sign: str
    proven: bool  # by a cell, and not only suggested by the delimiter


def decimal_mark(cells: Iterable[str], delimiter: str) -> DecimalMark:
    """Return the decimal mark that the cells show or, failing that, the delimiter suggests."""
    for text in cells:
        fits = [mark for mark in NUMBER if NUMBER[mark].fullmatch(text.translate(SPACES))]
        if len(fits) == 1:
            return DecimalMark(fits[0], True)
    return DecimalMark("," if delimiter == ";" else ".", False)


def apparent_value(text: str, mark: DecimalMark) -> Any:
    """Return the value that a cell looks like, or raise ValueError if that is unclear."""
    figure = text.translate(SPACES)
    if MISSING.fullmatch(text):
        raise ValueError("is no value. Every client needs one in every column.")
    if text.startswith("["):
        return from_json(text)
    if EITHER_WAY.fullmatch(figure) and mark.sign not in figure and not mark.proven:
        raise ValueError(
            "could be a fraction or thousands. Write it as "
            f"{re.sub('[.,]', '', figure)} or {re.sub('[.,]', mark.sign, figure)}0."
        )
    if NUMBER[mark.sign].fullmatch(figure):
        bare = re.sub(rf"[^\deE+\-{mark.sign}]", "", figure).replace(mark.sign, ".")
        if abs(float(bare)) == float("inf"):
            raise ValueError("is not a finite number.")
        return int(bare) if bare.lstrip("+-").isdigit() else float(bare)
    if any(pattern.fullmatch(figure) for pattern in NUMBER.values()):
        raise ValueError(f"does not use the decimal mark '{mark.sign}', as other cells do.")
    if MEASUREMENT.fullmatch(figure):
        raise ValueError("is not a plain number. Remove its unit or sign.")
    return BOOLEANS.get(text.casefold(), text)


def from_json(text: str) -> Any:
    """Return the value in a cell of JSON, or raise ValueError."""
    try:
        return parse_json(text, MAX_DEPTH)
    except ValueError as error:
        raise ValueError(f'should be JSON, such as [1.5, "a"]. {error}') from None


class BadCell(Exception):
    """A cell is refused. If population.allow can overrule that, `check` is the name to give."""

    def __init__(self, row: int, column: str, problem: str, check: Check | None = None) -> None:
        problem = str(refusal(check, problem)) if check else problem
        super().__init__(f"row {row}, column '{column:.80}': {problem}")


class Misfit(ValueError):
    """A number or a list breaks the annotation. Python itself would let that pass."""


class Column:
    """One column of a table. With `codes`, a leading zero marks it as text, unless annotated."""

    def __init__(self, name: str, rows: list[int], cells: list[str], annotation: Any, codes: bool):
        self.name = name
        self.rows = rows
        self.cells = cells
        self.type = adapter_for(annotation)
        self.choices = choices_of(annotation)
        self.distinct = list(dict.fromkeys(cells))
        if not self.type and codes and any(map(LEADING_ZERO.fullmatch, self.distinct)):
            self.type = TypeAdapter(str)
        first = max(self.distinct, key=bool)
        self.is_text = bool(self.type and fits(self.type, first) and not fits(self.type, 0.5))

    def values(self, mark: DecimalMark, allow: Collection[str]) -> list[Any]:
        """Return the value of each cell. `allow` names the checks that the user overrules."""
        values = []
        for row, text in zip(self.rows, self.cells, strict=True):
            try:
                values.append(
                    _typed(text, mark, self.type) if self.type else apparent_value(text, mark)
                )
            except Misfit as error:
                if "argument-type" not in allow:
                    problem = f"'{text:.80}' {error} Change the cell, or the annotation."
                    raise BadCell(row, self.name, problem, "argument-type") from None
                values.append(apparent_value(text, mark))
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


def _typed(text: str, mark: DecimalMark, adapter: TypeAdapter[Any]) -> Any:
    """Return the cell's apparent value, its text or a conversion, as the annotation admits."""
    is_text = bool(text) and not FAILED_FORMULA.fullmatch(text) and fits(adapter, text)
    if not is_text and text.casefold() in NOTHING and fits(adapter, None):
        return None
    try:
        value = from_json(text) if text.startswith("{") else apparent_value(text, mark)
    except ValueError:
        if not is_text:
            raise
        return text
    if is_text and (LEADING_ZERO.fullmatch(text) or not fits(adapter, value)):
        return text
    if rule := broken_rule(adapter, value, strict=False):
        kind = Misfit if type(value) in (int, float, list) else ValueError
        raise kind(f"does not fit the argument's annotation: {rule}.")
    converted = adapter.validate_json(json.dumps(value))
    # A run stores its clients as JSON, so a tuple stays a list, and a path or an enum stays text.
    return from_json(json.dumps(converted)) if type(converted) in (bool, int, float) else value
