"""A log's rows as numbers, and which of them follow each other."""

from dataclasses import dataclass

import numpy as np

from fedrac.config.logs import Logs

MAX_ROWS = 20_000_000
MAX_CELLS = 400_000_000
SHORTEST = 0.5  # of the usual time between two rows
LONGEST = 1.5


class BadLog(Exception):
    """A log is refused. The message follows the name of its file."""


@dataclass(frozen=True)
class Rows:
    """The columns that are used, in the file's order. A cell without a value is NaN.

    Attributes:
        names: Which column is which.
        cells: Each of those that hold a step's numbers, by its name.
        numbers: Each row's, as a spreadsheet shows it.
        episodes: A number for each row's episode, if a column names them.
        times: In any unit, if a column has them.
        are_seconds: Whether the times were dates, and so are known to be in seconds.
    """

    names: Logs
    cells: dict[str, np.ndarray]
    numbers: np.ndarray
    episodes: np.ndarray | None = None
    times: np.ndarray | None = None
    are_seconds: bool = False

    def have_all(self, names: list[str]) -> np.ndarray:
        """Return whether each row has a number in all of these columns."""
        present = np.ones(len(self.numbers), bool)
        for name in names:
            present &= np.isfinite(self.cells[name])
        return present

    def matrix(self, names: list[str], rows: np.ndarray) -> np.ndarray:
        return np.column_stack([self.cells[name][rows] for name in names])

    def first_empty_cell(self, row: int) -> str:
        """Say which of a row's cells has no value."""
        columns = {self.names.time or "": self.times, self.names.episode or "": self.episodes}
        columns |= self.cells
        empty = (name for name, x in columns.items() if x is not None and not np.isfinite(x[row]))
        name = next(empty)
        kind = "time" if name == self.names.time else "number" if name in self.cells else "value"
        return f"row {self.numbers[row]} has no {kind} in the column '{name:.80}'"


def check_size(rows: int, columns: int) -> None:
    """Raise BadLog for a log that is too large."""
    if rows > MAX_ROWS or rows * columns > MAX_CELLS:
        raise BadLog(
            f"it is past the limit of {MAX_ROWS:,} rows, or of {MAX_CELLS:,} cells in the columns "
            "that are used. Give a part of it."
        )


def in_order(rows: Rows, step_seconds: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows' places in the order of time, and whether the next one follows each.

    Args:
        rows: A log's.
        step_seconds: The length of the environment's step, if it is known.
    """
    episodes = np.zeros(len(rows.numbers)) if rows.episodes is None else rows.episodes
    if rows.times is None:
        _refuse_scattered_episodes(rows, episodes)
        return np.arange(len(episodes)), np.append(episodes[1:] == episodes[:-1], False)
    order = _without_doubles(rows, rows.times, episodes, _by_time(rows.times, episodes))
    intervals = np.where(np.diff(episodes[order]) == 0, np.diff(rows.times[order]), np.nan)
    if np.isnan(intervals).all():
        return order, np.zeros(len(order), bool)
    usual = float(np.nanmedian(intervals))
    if rows.are_seconds and step_seconds and abs(usual / step_seconds - 1) > 0.1:
        raise BadLog(
            f"its rows are {usual:g} s apart, and population.step_seconds is {step_seconds:g}. "
            "Export a row for each of the environment's steps."
        )
    _refuse_overlaps(rows, order, intervals <= SHORTEST * usual)
    follows = (intervals > SHORTEST * usual) & (intervals < LONGEST * usual)
    return order, np.append(follows, False)


def _by_time(times: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """Return the places of the rows that have a time, sorted within each episode."""
    order = np.flatnonzero(np.isfinite(times) & np.isfinite(episodes))
    order = order[np.argsort(times[order], kind="stable")]
    numbers = episodes[order].astype(np.int64)
    beginnings = np.full(numbers.max(initial=0) + 1, len(order))
    np.minimum.at(beginnings, numbers, np.arange(len(order)))
    return order[np.argsort(beginnings[numbers], kind="stable")]


def _without_doubles(
    rows: Rows, times: np.ndarray, episodes: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """Drop each row that repeats the one before it. Refuse one that only has its time."""
    doubled = np.flatnonzero((np.diff(times[order]) == 0) & (np.diff(episodes[order]) == 0))
    firsts = order[doubled]
    seconds = order[doubled + 1]
    differ = np.zeros(len(doubled), bool)
    for cells in rows.cells.values():
        differ |= ~np.isclose(cells[firsts], cells[seconds], rtol=0, atol=0, equal_nan=True)
    if differ.any():
        one, other = rows.numbers[[firsts[differ][0], seconds[differ][0]]]
        raise BadLog(
            f"rows {one} and {other} have the same time, and different values. Export one "
            "machine's rows, with the date and the seconds, and in UTC if the clocks were put back."
        )
    return np.delete(order, doubled + 1)


def _refuse_overlaps(rows: Rows, order: np.ndarray, is_short: np.ndarray) -> None:
    """Refuse rows that only sorting has brought too close, as they are two series shuffled."""
    is_shuffled = is_short & (abs(np.diff(order)) > 1)
    if is_shuffled.any():
        place = is_shuffled.argmax()
        one, other = sorted(rows.numbers[order[place : place + 2]])
        raise BadLog(
            f"rows {one} and {other} are less than a step apart in time, so two series overlap. "
            "Export one machine's rows, and in UTC if the clocks were put back."
        )


def _refuse_scattered_episodes(rows: Rows, episodes: np.ndarray) -> None:
    """Refuse an episode that goes on after another's rows. They are numbered as they first come."""
    named = np.flatnonzero(np.isfinite(episodes))
    if (goes_back := np.diff(episodes[named]) < 0).any():
        raise BadLog(
            f"row {rows.numbers[named[goes_back.argmax() + 1]]} goes back to an earlier episode, "
            "so the rows are not in order. Sort them, or name their times in logs.time."
        )
