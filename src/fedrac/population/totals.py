"""Tell a spreadsheet's row of totals or averages from a client that happens to have such a name."""

import itertools
import math
import re
from collections.abc import Sequence
from contextlib import suppress

from fedrac.population.columns import BadCell, Column, DecimalMark, apparent_value

LABEL = re.compile(
    r"\b(?:(?:sub)?tota(?:le?s?|al|ux)|sum(?:me|a)?|somme|gesamt\w*|итого|всего|合計|合计"
    r"|(?P<mean>average|avg|mean|mittelwert|durchschnitt|moyenne|promedio|среднее))\b",
    re.IGNORECASE,
)
OPTIONS = ("sum", "mean", "average", "avg")  # as in reduction="mean"
TRIED_LABELS = 10


def check_for_totals(columns: Sequence[Column], mark: DecimalMark) -> None:
    """Raise BadCell for a row that sums up the others, by its name and its numbers or its place."""
    labels = (
        (column, text, label)
        for column in columns
        for text in reversed(column.distinct)  # the last row is the likeliest
        if len(text) < 80 and text not in column.choices and (label := LABEL.search(text))
    )
    labelled = list(itertools.islice(labels, TRIED_LABELS))
    numbers = [_numbers(column, mark) for column in columns] if labelled else []
    for column, text, label in reversed(labelled):
        if _is_summary(column, text, label, numbers):
            row = column.rows[column.cells.index(text)]
            problem = (
                f"'{text}' looks like a summary of the other rows. "
                "Delete the row, or rename the client."
            )
            raise BadCell(row, column.name, problem, "total-row")


def _is_summary(
    column: Column, text: str, label: re.Match[str], numbers: Sequence[dict[int, float]]
) -> bool:
    """Return whether the first row with the cell `text` is a summary of the others."""
    row = column.rows[column.cells.index(text)]
    is_first = row == column.rows[0]
    is_last = row == column.rows[-1]
    averages = bool(label["mean"])
    # A zero is the sum of zeros, and any constant its own mean, so neither tells anything.
    telling = [each for each in numbers if each.get(row) and not (averages and _is_flat(each))]
    agree = [_sums_up(row, each, averages, is_first or is_last) for each in telling]
    adds_up = any(agree) and 2 * sum(agree) >= len(agree)
    if text in OPTIONS:
        return adds_up and is_last
    # A total is often out of date, or leaves out hidden rows. Its name then tells.
    is_bare = text.casefold().removeprefix("grand ").strip(":. ") == label[0].casefold()
    is_only_total = not averages and column.cells.count(text) == 1
    return adds_up or (is_bare and (is_last or is_only_total))


def _numbers(column: Column, mark: DecimalMark) -> dict[int, float]:
    if column.is_text:
        return {}
    numbers = {}
    for row, text in zip(column.rows, column.cells, strict=True):
        with suppress(ValueError):
            if type(value := apparent_value(text, mark)) in (int, float):
                numbers[row] = value
    return numbers


def _is_flat(numbers: dict[int, float]) -> bool:
    return len(set(numbers.values())) == 1


def _sums_up(row: int, numbers: dict[int, float], averages: bool, at_an_end: bool) -> bool:
    """Return whether the row's number is the sum or the mean of the others, or of those above.

    A row at an end may be rounded. Anywhere else it has to be exact.
    """
    shown = numbers[row]
    others = [float(x) for place, x in numbers.items() if place != row]
    if at_an_end:
        rounding = 0.51 * 10 ** -len(f"{shown:.12g}".partition(".")[2])
        summary = sum(others) / max(1, len(others)) if averages else sum(others)
        return bool(others) and math.isclose(summary, shown, abs_tol=rounding)
    above = [float(x) for place, x in numbers.items() if place < row]
    if averages:
        return len(above) > 1 and math.isclose(sum(above) / len(above), shown)
    # Sorting a sheet moves its total in among the clients.
    return any(len(parts) > 1 and math.isclose(sum(parts), shown) for parts in (above, others))
