"""A CSV file of clients, as spreadsheets save it: one client a row, one argument a column."""

import csv
import itertools
import logging
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedrac.config.base import MAX_CLIENTS
from fedrac.core.documents import MAX_DEPTH
from fedrac.core.errors import BadInput, nearest
from fedrac.core.files import read_text
from fedrac.population.columns import BadCell, Column, DecimalMark, apparent_value, decimal_mark

log = logging.getLogger("fedrac")

MAX_BYTES = 20_000_000
MAX_LINES = 1_100_000  # a whole sheet, as a spreadsheet may save its empty rows too
MAX_COLUMNS = 100_000
MAX_CELLS = 10_000_000
MAX_LINE_LENGTH = 1_000_000
DELIMITERS = ";,\t|"
HEADER_DEPTH = 30  # how many filled rows may hold the header
NAME = re.compile(r"[^\W\d][\w .+*-]*")
MODEL_PART = re.compile(r"(geom|body)\.(.+)\.(\w+)", re.IGNORECASE)
UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|\.\.\.\d+")  # an index, and one that was read back
FRACTION = re.compile(r"[+-]?\d*[.,]\d+([eE][+-]?\d+)?|-\d+")
# No Western language has four accented letters in a row, or such a sign inside a word.
GARBLED = re.compile(r"[^\x00-\x7f\s–—…]{4,}|[^\W\d]+[£¥³¹¼½¾¿¡±×÷¤¦¨¯¸¶§ˆ˜][a-z]+")
INVISIBLE = re.compile("[\0\ufeff\u200b\u200e\u200f]")

Row = tuple[int, list[str]]  # the number that a spreadsheet shows, and the cells

LABEL = re.compile(
    r"\b(?:(?:sub)?tota(?:le?s?|al|ux)|sum(?:me|a)?|somme|gesamt\w*|итого|всего|合計|合计"
    r"|(?P<mean>average|avg|mean|mittelwert|durchschnitt|moyenne|promedio|среднее))\b",
    re.IGNORECASE,
)
OPTIONS = ("sum", "mean", "average", "avg")  # as in reduction="mean"
TRIED_LABELS = 10


def read_table(
    path: Path,
    known: Collection[str],
    takes_others: bool,
    annotation_of: Callable[[str], Any] = lambda name: Any,
    encoding: str | None = None,
    by_looks: bool = False,
    allow: Collection[str] = (),
) -> list[dict[str, Any]]:
    """Return each row's arguments.

    Args:
        path: The CSV file.
        known: The environment's arguments, which find the header and fix its spelling.
        takes_others: Whether a column may have any other name.
        annotation_of: Gives the type of a column, or Any.
        encoding: The file's, if the user has named it.
        by_looks: Take every row and cell for what it looks like, as runs without clients.json did.
        allow: The checks that the user overrules.
    """
    text = _read_text(path, encoding, by_looks)
    try:
        delimiter, rows, cells, labels = _cells(INVISIBLE.sub("", text), known, takes_others)
        columns = [
            Column(name, rows, column, Any if by_looks else annotation_of(name), codes=not by_looks)
            for name, column in cells.items()
        ]
        figures = (text for each in columns if not each.is_text for text in each.distinct)
        mark = decimal_mark(figures, delimiter)
        if not (by_looks or "total-row" in allow):
            check_for_totals([*labels, *columns], mark)
        values = [column.values(mark, allow) for column in columns]
    except BadCell as error:
        raise BadInput(f"{path}, {error}") from None
    except csv.Error as error:
        raise BadInput(f"{path} is not a table of clients: {error}.") from None
    return [dict(zip(cells, row, strict=True)) for row in zip(*values, strict=True)]


def _read_text(path: Path, encoding: str | None, by_looks: bool) -> str:
    cure = "Save it as CSV in UTF-8, or name its encoding in population.table_encoding."
    text, used = read_text(path, MAX_BYTES, encoding, cure)
    if encoding or used.startswith("utf") or text.isascii():
        return text
    if not by_looks and (garbled := GARBLED.search(text)):
        raise BadInput(
            f"{path} is not UTF-8, and as Windows-1252 it has the letters {garbled[0]!r:.40}. "
            f'{cure} Examples are "cp1250", "cp1251" and "shift_jis".'
        )
    log.warning(
        f"{path} is not UTF-8, so it is read as Windows-1252 ({used}). If its letters come "
        'out wrong, set population.table_encoding, such as "cp1250", or save it as UTF-8.'
    )
    return text


def _cells(
    text: str, known: Collection[str], takes_others: bool
) -> tuple[str, list[int], dict[str, list[str]], list[Column]]:
    """Split a table into its parts.

    Returns:
        The delimiter (empty for one column), the clients' row numbers, each argument's cells, and
        the columns of row labels, which are no arguments.
    """
    if text.count("\n") > MAX_LINES:
        raise csv.Error(f"it has over {MAX_LINES:,} lines. The limit is {MAX_CLIENTS:,} clients")
    spellings = {loosely(name): name for name in known} | {name: name for name in known}
    delimiter, start, header = _find_header(text, spellings)
    headings = header
    for candidate in delimiter if len(header) > 1 else DELIMITERS:  # one heading shows none
        if _lacks_first_heading(text, candidate, start, header):
            delimiter = candidate
            headings = ["", *header]
    labelled = len(list(itertools.takewhile(UNNAMED.fullmatch, headings)))
    names = _column_names([""] * labelled + headings[labelled:], start, spellings, takes_others)

    def body() -> Iterator[Row]:
        return (row for row in _rows(text, delimiter) if row[0] > start and row[1] != header)

    count = sum(1 for _ in itertools.islice(body(), MAX_CLIENTS + 1))  # before any is kept
    if not 0 < count <= MAX_CLIENTS:
        raise csv.Error(f"it has {'too many' if count else 0} clients, not 1 to {MAX_CLIENTS:,}")
    if count * len(names) > MAX_CELLS:
        raise csv.Error(f"its rows and columns make more than the limit of {MAX_CELLS:,} cells")
    rows = dict(body())
    for row, cells in rows.items():
        for place, cell in enumerate(cells):
            if cell and place >= labelled and place not in names:
                problem = f"'{cell:.80}' is under no header. Name the column, or remove the cell."
                raise BadCell(row, str(place + 1), problem)
    columns = {
        name: [cells[place] if place < len(cells) else "" for cells in rows.values()]
        for place, name in names.items()
    }
    labels = [_labels(place, headings[place], rows) for place in range(labelled)]
    return delimiter if len(headings) > 1 else "", list(rows), columns, labels


def _lacks_first_heading(text: str, delimiter: str, start: int, header: list[str]) -> bool:
    """Return whether R's write.table saved it, which gives its quoted row labels no heading."""
    if not re.search(f'"{re.escape(header[-1])}"\n"[^"\n]*"{re.escape(delimiter)}', text):
        return False
    first = next((cells for row, cells in _rows(text, delimiter) if row > start), [])
    return len(first) == len(header) + 1


def _labels(place: int, heading: str, rows: dict[int, list[str]]) -> Column:
    """Return a column of row labels. Refuse one that looks like an argument without its heading."""
    cells = [cells[place] if place < len(cells) else "" for cells in rows.values()]
    name = heading or str(place + 1)
    is_used = any(cells)
    seen = set()
    for row, cell in zip(rows, cells, strict=True):
        if is_used and not cell:
            problem = "the row has no label, unlike others, and the column names no argument."
            raise BadCell(row, name, f"{problem} Name the column, or remove it or the row.")
        is_repeated_text = cell in seen and not cell.isdecimal()  # pandas' concat repeats numbers
        if is_used and (is_repeated_text or FRACTION.fullmatch(cell)):
            problem = f"'{cell:.80}' is no row label, and its column names no argument."
            raise BadCell(row, name, f"{problem} Name the column, or remove it.")
        seen.add(cell)
    return Column(name, list(rows), cells, str, codes=False)


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True)
    unclosed = text.count('"') % 2
    for number, raw in enumerate(reader, start=1):
        if len(raw) > MAX_COLUMNS:
            raise csv.Error(f"row {number} is past the limit of {MAX_COLUMNS:,} columns")
        cells = list(map(str.strip, raw)) if any(raw) else []
        while cells and not cells[-1]:
            cells.pop()
        if unclosed and any("\n" in cell for cell in cells):
            raise csv.Error(f"a quotation mark in row {number} is never closed")
        if cells and not (len(cells) == 1 and cells[0].startswith(("# ", "sep="))):
            yield number, cells


def _lines(text: str) -> Iterator[str]:
    for line in re.finditer(r".*\n|.+", text):
        if line.end() - line.start() > MAX_LINE_LENGTH:
            raise csv.Error(f"a line is past the limit of {MAX_LINE_LENGTH:,} characters")
        yield line[0]


def _find_header(text: str, spellings: dict[str, str]) -> tuple[str, int, list[str]]:
    """Return the delimiter and the row that name the most arguments, with that row's cells."""
    best = None
    best_score = (0, 0)
    for delimiter in DELIMITERS:
        for number, cells in itertools.islice(_rows(text, delimiter), HEADER_DEPTH):
            names = [cell for cell in cells if NAME.fullmatch(cell)]
            score = sum(bool(_spelling(name, spellings)) for name in names), len(names)
            if score > best_score and (score[0] or not any(c[:1].isdigit() for c in cells)):
                best = (delimiter, number, cells)
                best_score = score
    if best is None:
        raise csv.Error("no row names the environment's arguments")
    return best


def _column_names(
    header: list[str], row: int, spellings: dict[str, str], takes_others: bool
) -> dict[int, str]:
    places: dict[str, int] = {}
    for place, cell in ((place, cell) for place, cell in enumerate(header) if cell):
        if not ((name := _spelling(cell, spellings)) or takes_others):
            cure = (
                f"Remove or rename the column. {nearest(cell, spellings.values())} "
                "A column of names goes in population.name_column."
            )
            raise BadCell(row, cell, f"the environment has no such argument. {cure}")
        if cell.count(".") >= MAX_DEPTH:
            raise BadCell(row, cell, f"the name is nested past the limit of {MAX_DEPTH} levels.")
        if places.setdefault(name or cell, place) != place:
            raise BadCell(row, cell, "the header has this column twice. Keep one.")
    return {place: name for name, place in places.items()}


def _spelling(cell: str, spellings: dict[str, str]) -> str | None:
    """Return the argument that a header cell names. After a dot, its own spelling counts."""
    parent, dot, part = cell.partition(".")
    if (name := spellings.get(parent) or spellings.get(loosely(parent))) and (part or not dot):
        return name + dot + part
    robot = MODEL_PART.fullmatch(cell)
    return f"{robot[1].lower()}.{robot[2]}.{robot[3].lower()}" if robot else None


def loosely(name: str) -> str:
    """Return a heading in a form that ignores capitals, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", name.casefold())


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
