"""A CSV file of clients, as spreadsheets save it: one client a row, one argument a column."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from fedrac.config.numbers import MAX_CLIENTS
from fedrac.core.errors import BadInput, nearest
from fedrac.core.files import read_text
from fedrac.population.cells import BadCell, decimal_mark, read_column

MAX_BYTES = 20_000_000
HEADER_DEPTH = 30  # how many filled rows may hold the header
NAME = re.compile(r"[^\W\d][\w .+*-]*")
MODEL_PART = re.compile(r"(geom|body)\.(.+)\.(\w+)", re.IGNORECASE)
INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"))

Row = tuple[int, list[str]]  # the number that a spreadsheet shows, and the cells


def read_table(path: Path, known: Collection[str], takes_others: bool) -> list[dict[str, Any]]:
    """`known` names the environment's arguments, which find the header and fix its spelling."""
    text = read_text(path, MAX_BYTES)[0].translate(INVISIBLE)
    spellings = {_loosely(name): name for name in known} | {name: name for name in known}
    try:
        delimiter, header_row, header = _find_header(text, spellings)
        body = [row for row in _rows(text, delimiter) if row[0] > header_row and row[1] != header]
        if not 0 < len(body) <= MAX_CLIENTS:
            raise BadInput(f"{path} has {len(body)} clients. It needs 1 to {MAX_CLIENTS:,}.")
        names = _column_names(header, header_row, spellings, takes_others)
        columns = _columns(names, body)
        mark = decimal_mark(
            itertools.chain(*columns.values()), delimiter if len(header) > 1 else ""
        )
        values = [read_column(name, cells, mark) for name, cells in columns.items()]
    except BadCell as error:
        raise BadInput(f"{path}, {error}") from None
    except csv.Error as error:
        raise BadInput(f"{path} is not a table of clients: {error}.") from None
    return [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    for number, raw in enumerate(reader, start=1):
        cells = [cell.strip() for cell in raw]
        while cells and not cells[-1]:
            cells.pop()
        if any("\n" in cell for cell in cells) and text.count('"') % 2:
            raise csv.Error(f"a quotation mark in row {number} is never closed")
        if cells and not (len(cells) == 1 and re.match(r"# |sep=", cells[0])):
            yield number, cells


def _find_header(text: str, spellings: dict[str, str]) -> tuple[str, int, list[str]]:
    """The row, under any delimiter, that names the most arguments. Titles above it lose."""
    best, best_score = None, (0, 0)
    for delimiter in ";,\t|":
        for number, cells in itertools.islice(_rows(text, delimiter), HEADER_DEPTH):
            names = [cell for cell in cells if NAME.fullmatch(cell)]
            score = sum(bool(_spelling(name, spellings)) for name in names), len(names)
            if any(cell[:1].isdigit() for cell in cells) and not score[0]:
                continue
            if score > best_score:
                best, best_score = (delimiter, number, cells), score
    if best is None:
        raise csv.Error("no row names the environment's arguments")
    return best


def _column_names(
    header: list[str], row: int, spellings: dict[str, str], takes_others: bool
) -> dict[int, str]:
    names: dict[int, str] = {}
    for place, cell in enumerate(header):
        name = _spelling(cell, spellings)
        if cell and not name and not takes_others:
            hint = nearest(cell, spellings.values())
            raise BadCell(
                row,
                cell,
                f"the environment has no such argument. Remove or rename the column. {hint}",
            )
        if (name := name or cell) in names.values():
            raise BadCell(row, cell, "the header has this column twice. Keep one.")
        if name:
            names[place] = name
    return names


def _columns(names: dict[int, str], body: list[Row]) -> dict[str, list[tuple[int, str]]]:
    for row, cells in body:
        for place, cell in enumerate(cells):
            if cell and place not in names:
                problem = f"'{cell}' is under no header. Name the column, or remove the cell."
                raise BadCell(row, str(place + 1), problem)
    return {
        name: [(row, cells[place] if place < len(cells) else "") for row, cells in body]
        for place, name in names.items()
    }


def _spelling(cell: str, spellings: dict[str, str]) -> str | None:
    """The argument that a header cell names. In a part of a robot, the part's own case counts."""
    if part := MODEL_PART.fullmatch(cell):
        return f"{part[1].lower()}.{part[2]}.{part[3].lower()}"
    return spellings.get(cell) or spellings.get(_loosely(cell))


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.casefold())
