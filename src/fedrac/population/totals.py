"""Tell a spreadsheet's row of totals or averages from a client that happens to have such a name."""

import itertools
import logging
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fedrac.population.cells import DecimalMark, apparent_value
from fedrac.population.columns import BadCell, Column

log = logging.getLogger("fedrac")

LABEL = re.compile(
    r"\b(?:(?:sub)?tota(?:le?s?|al|ux)|sum(?:me|a)?|somme|gesamt\w*|итого|всего|合計|合计"
    r"|(?P<mean>average|avg|mean|mittelwert|durchschnitt|moyenne|promedio|среднее))\b",
    re.IGNORECASE,
)
TRIED_LABELS = 10


def check_for_totals(path: Path, columns: Sequence[Column], mark: DecimalMark) -> None:
    """Refuse a row whose name and numbers both sum the others up. Warn of a doubtful last row."""
    labels = (
        (column, text, label)
        for column in columns
        for text in column.distinct
        if len(text) < 80 and (label := LABEL.search(text))
    )
    labelled = list(itertools.islice(labels, TRIED_LABELS))
    numbers = [_numbers(column, mark) for column in columns] if labelled else []
    for column, text, label in labelled:
        row = column.rows[column.cells.index(text)]
        at_an_end = row in (column.rows[0], column.rows[-1])
        averages = bool(label["mean"])
        # A zero is the sum of zeros, and any constant its own mean, so neither tells anything.
        telling = [each for each in numbers if each.get(row) and not (averages and _is_flat(each))]
        agree = [_sums_up(row, each, averages, at_an_end) for each in telling]
        is_option = text in ("sum", "mean", "average", "avg")  # as in reduction="mean"
        problem = f"'{text}' looks like a summary of the other rows"
        adds_up = any(agree) and 2 * sum(agree) >= len(agree)
        if adds_up and not is_option:
            raise BadCell(row, column.name, f"{problem}. Delete the row, or rename the client.")
        is_bare = text.casefold().removeprefix("grand ").strip(":. ") == label[0].casefold()
        if row == column.rows[-1] and (adds_up or (is_bare and not is_option)):
            log.warning(f"{path}, row {row}: {problem}. It counts as a client. If not, delete it.")


def _numbers(column: Column, mark: DecimalMark) -> dict[int, float]:
    numbers = {}
    for row, text in () if column.is_text else zip(column.rows, column.cells, strict=True):
        with suppress(ValueError):
            if type(value := apparent_value(text, mark)) in (int, float):
                numbers[row] = value
    return numbers


def _is_flat(numbers: dict[int, float]) -> bool:
    return len(set(numbers.values())) == 1


def _sums_up(row: int, numbers: dict[int, float], averages: bool, at_an_end: bool) -> bool:
    """A row at an end may round the sum or mean of all others. A subtotal has to be exact."""
    shown = numbers[row]
    parts = [float(x) for place, x in numbers.items() if place < row or (at_an_end and place > row)]
    if len(parts) < (1 if at_an_end else 2):
        return False
    rounding = 0.51 * 10 ** -len(f"{shown:.12g}".partition(".")[2]) if at_an_end else 0
    return math.isclose(sum(parts) / (len(parts) if averages else 1), shown, abs_tol=rounding)
