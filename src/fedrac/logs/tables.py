"""Read the named columns of a CSV or a Parquet file, a part at a time."""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from fedrac.config.logs import Logs
from fedrac.core.errors import nearest
from fedrac.core.files import encoding_of
from fedrac.logs.cells import BadCell, episodes_in, is_text, numbers_in, times_in
from fedrac.logs.rows import BadLog, Rows, check_size
from fedrac.population.columns import DecimalMark, decimal_mark
from fedrac.population.table import DELIMITERS, INVISIBLE, loosely

HEAD_BYTES = 1_000_000  # in which a CSV file's header, encoding and decimal mark are found
HEADER_DEPTH = 200  # how many rows may come before the header
MAX_BYTES = 20_000_000_000


class Table(NamedTuple):
    """A file that is being read.

    Attributes:
        batches: Its rows, with a column for each of the names that were asked for.
        mark: The decimal mark of its text.
        first_row: The number of the first.
        short_rows: The numbers of those that lack some cells, and so are in no batch. It grows as
            they are read.
    """

    batches: Iterator[Any]
    mark: DecimalMark = DecimalMark(".", False)
    first_row: int = 1
    short_rows: Sequence[int] = ()

    def numbers_of(self, count: int) -> np.ndarray:
        """Return the numbers of the batches' first `count` rows."""
        numbers = np.arange(self.first_row, self.first_row + count + len(self.short_rows))
        return np.delete(numbers, np.array(self.short_rows, int) - self.first_row)[:count]


def open_table(path: Path, names: list[str]) -> Table:
    """Begin to read the columns with these `names`, or raise BadLog if the file lacks any."""
    if path.stat().st_size > MAX_BYTES:
        raise BadLog(f"it is past the limit of {MAX_BYTES / 1e9:g} GB. Give a part of it.")
    with pa.input_stream(str(path)) as stream:
        head = stream.read(HEAD_BYTES)
    return _open_parquet(path, names) if head.startswith(b"PAR1") else _open_csv(path, head, names)


def read_rows(path: Path, names: Logs) -> Rows:
    """Return the file's rows, or raise BadLog."""
    table = open_table(path, names.columns)
    parts: dict[str, list[np.ndarray]] = {name: [] for name in names.numeric_columns}
    labels: dict[str, list[Any]] = {name: [] for name in (names.episode, names.time) if name}
    blanks = []
    count = 0
    for batch in table.batches:
        check_size(count + len(batch), len(names.columns))
        columns = {name: _tidied(batch[name], name) for name in names.columns}
        for name, numbers in parts.items():
            numbers.append(_converted(numbers_in, columns[name], name, table, count))
        for name, texts in labels.items():
            texts.append(columns[name])
        blanks.append(np.all([np.asarray(each.is_null()) for each in columns.values()], axis=0))
        count += len(batch)
    if not count:
        raise BadLog("it has no rows under its header.")
    cells = {name: np.concatenate(parts.pop(name)) for name in names.numeric_columns}
    episodes = episodes_in(pa.chunked_array(labels[names.episode])) if names.episode else None
    times, are_seconds = None, False
    if names.time:
        column = pa.chunked_array(labels[names.time])
        times, are_seconds = _converted(times_in, column, names.time, table, 0)
    del labels
    rows = Rows(names, cells, table.numbers_of(count), episodes, times, are_seconds)
    return _as_records(rows, np.concatenate(blanks), table.short_rows)


def _as_records(rows: Rows, is_blank: np.ndarray, short_rows: Sequence[int]) -> Rows:
    """Return `rows` with an empty one for each short row, and without the blank ones.

    Where neither times nor episodes are named, a blank row stays, and ends an episode.
    """
    is_kept = ~is_blank if rows.names.episode or rows.names.time else np.ones_like(is_blank)
    places = np.searchsorted(rows.numbers[is_kept], short_rows)

    def mended(column: Any, filler: Any = np.nan) -> Any:
        return None if column is None else np.insert(column[is_kept], places, filler)

    cells = {name: mended(rows.cells.pop(name)) for name in list(rows.cells)}
    numbers = mended(rows.numbers, short_rows)
    return Rows(
        rows.names, cells, numbers, mended(rows.episodes), mended(rows.times), rows.are_seconds
    )


def _tidied(column: Any, name: str) -> Any:
    """Return a column without spaces round its text. An empty cell, or the heading, is null."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_nested(column.type):
        raise BadLog(f"the column '{name:.80}' holds {column.type}. Give each number its own.")
    if not is_text(column):
        return column
    text = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.is_in(text, pa.array(["", name], text.type)), None, text)


def _converted(convert: Any, column: Any, name: str, table: Table, rows_before: int) -> Any:
    try:
        return convert(column, table.mark)
    except BadCell as error:
        row = table.numbers_of(rows_before + error.place + 1)[-1]
        raise BadLog(f"row {row}, column '{name:.80}': {error}") from None


def _open_parquet(path: Path, names: list[str]) -> Table:
    # Given a path, pyarrow sets up its file systems, which clash with those in SUMO's own Arrow.
    file = pyarrow.parquet.ParquetFile(pa.OSFile(str(path)))
    check_size(file.metadata.num_rows, len(names))
    headings = file.schema_arrow.names
    wanted = [headings[place] for place in _places(headings, names)]
    batches = file.iter_batches(columns=wanted, use_threads=False)
    return Table(batch.select(wanted).rename_columns(names) for batch in batches)


def _open_csv(path: Path, head: bytes, names: list[str]) -> Table:
    if not (encoding := encoding_of(head)):
        raise BadLog("it is neither text nor Parquet. Save it as CSV in UTF-8.")
    text = INVISIBLE.sub("", head.decode(encoding, errors="ignore"))
    delimiter, header_row = _find_header(text, names)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    *_, header = islice(reader, header_row)
    lines_above = reader.line_num
    places = _places(header, names)
    body = list(reader)
    width = _width(header, body, header_row)
    figures = (row[place].strip() for row in body if len(row) == width for place in places)
    short_rows: list[int] = []

    def skip_if_short(row: Any) -> str:
        short_rows.append(row.number - lines_above + header_row)
        return "skip" if row.actual_columns < width else "error"

    def batches() -> Iterator[Any]:
        wanted = list(map(str, places))
        reading = pyarrow.csv.ReadOptions(
            use_threads=False,
            skip_rows=lines_above,
            column_names=list(map(str, range(max(width, max(places) + 1)))),
            encoding=encoding,
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=skip_if_short,
        )
        as_text = dict.fromkeys(wanted, pa.string())
        converting = pyarrow.csv.ConvertOptions(column_types=as_text, include_columns=wanted)
        try:
            for batch in pyarrow.csv.open_csv(path, reading, parsing, converting):
                yield batch.rename_columns(names)
        except pa.ArrowInvalid as error:
            if "Expected" in str(error):
                raise _too_wide(short_rows[-1]) from None
            raise

    return Table(batches(), decimal_mark(figures, delimiter), header_row + 1, short_rows)


def _find_header(text: str, names: list[str]) -> tuple[str, int]:
    """Return the delimiter and the number of the row that has the most of the `names`."""
    wanted = set(map(loosely, names))
    scores = {}
    for delimiter in DELIMITERS:
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        for number, cells in enumerate(islice(rows, HEADER_DEPTH), start=1):
            found = wanted.intersection(loosely(cell.strip()) for cell in cells)
            scores[delimiter, number] = len(found), sum(map(bool, cells))
    if not scores:
        raise BadLog("it is empty.")
    return max(scores, key=scores.__getitem__)


def _places(header: list[str], names: list[str]) -> list[int]:
    """Return each name's place in the header. Capitals and spaces count only where they must."""
    headings = [cell.strip() for cell in header]
    places = []
    for name in names:
        found = [place for place, cell in enumerate(headings) if cell == name]
        found = found or [p for p, cell in enumerate(headings) if loosely(cell) == loosely(name)]
        if not found:
            raise BadLog(f"it has no column '{name:.80}'. {nearest(name, filter(None, headings))}")
        if len(found) > 1 or found[0] in places:
            raise BadLog(f"'{name:.80}' is the name of two columns. Give each its own.")
        places.append(found[0])
    return places


def _width(header: list[str], body: list[list[str]], header_row: int) -> int:
    """Return how many cells a whole row has. It may end with a delimiter, unlike the header."""
    for number, cells in enumerate(body, start=header_row + 1):
        if len(cells) > len(header) and any(map(str.strip, cells[len(header) :])):
            raise _too_wide(number)
    named = max(place for place, cell in enumerate(header, start=1) if cell.strip())
    widths = Counter(len(cells) for cells in body if len(cells) >= named)
    return max(widths, key=widths.__getitem__, default=len(header))


def _too_wide(row: int) -> BadLog:
    return BadLog(
        f"row {row} has too many cells, so they may be under the wrong headings. "
        "Is there a delimiter within a number or a text?"
    )
