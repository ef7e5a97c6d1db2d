"""Read a table's cells as numbers, booleans, lists or text, by their looks alone."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from fedrac.core.documents import MAX_DEPTH, parse_json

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


class DecimalMark(NamedTuple):
    sign: str
    proven: bool  # by a cell, and not only suggested by the delimiter


def decimal_mark(cells: Iterable[str], delimiter: str) -> DecimalMark:
    for text in cells:
        fits = [mark for mark in NUMBER if NUMBER[mark].fullmatch(text.translate(SPACES))]
        if len(fits) == 1:
            return DecimalMark(fits[0], True)
    return DecimalMark("," if delimiter == ";" else ".", False)


def apparent_value(text: str, mark: DecimalMark) -> Any:
    """What a cell looks like. Where that is unclear, a ValueError says why."""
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
    try:
        return parse_json(text, MAX_DEPTH)
    except ValueError as error:
        raise ValueError(f'should be JSON, such as [1.5, "a"]. {error}') from None
