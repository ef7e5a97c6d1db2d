"""Turn a column of a log into numbers, times or episodes. A cell without one becomes NaN."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedrac.population.columns import BOOLEANS, NUMBER, DecimalMark, decimal_mark

SAMPLE = 2000  # the cells that decide how a column of times is written
AT_A_TIME = 500_000  # times are parsed
ONLY_A_CLOCK = r"^\d+:\d+"


class BadCell(Exception):
    """The cell at `place` in its column is refused."""

    def __init__(self, column: Any, is_bad: Any, problem: str) -> None:
        self.place = pc.index(is_bad, True).as_py()
        super().__init__(f"'{column[self.place].as_py():.80}' {problem}")


def is_text(column: Any) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def numbers_in(column: Any, mark: DecimalMark) -> np.ndarray:
    """Return a column's numbers. True is 1 and false is 0."""
    if not is_text(column):
        return _floats(column)
    with suppress(pa.ArrowInvalid):  # this quick way takes only plain numbers
        if mark.sign == ".":
            return _floats(column)
    text = pc.replace_substring(pc.replace_substring_regex(column, r"\pZ", " "), "−", "-")
    is_number = _matches(text, mark.sign)
    other = "." if mark.sign == "," else ","
    is_other = _matches(text, other)
    if pc.any(is_bad := pc.and_not(is_other, is_number)).as_py():
        raise BadCell(column, is_bad, f"does not use the decimal mark '{mark.sign}', as others do.")
    is_either = pc.and_(is_other, pc.match_substring(text, other))
    if not mark.proven and pc.any(is_either).as_py():
        raise BadCell(column, is_either, "could be a fraction or thousands. Save more decimals.")
    bare = pc.replace_substring_regex(pc.if_else(is_number, text, None), f"[{other} '’]", "")
    numbers = _floats(pc.replace_substring(bare, mark.sign, "."))
    truths = pc.index_in(pc.utf8_lower(text), pa.array(list(BOOLEANS), text.type))
    return np.where(np.isnan(numbers), _floats(pc.take(list(BOOLEANS.values()), truths)), numbers)


def episodes_in(column: Any) -> np.ndarray:
    """Return a number for each row's episode, counted as they first come."""
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    return _floats(pc.index_in(column, pc.unique(column), skip_nulls=True))


def times_in(column: Any, mark: DecimalMark) -> tuple[np.ndarray, bool]:
    """Return a column's times, and whether they are seconds. Plain numbers may have any unit."""
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return _seconds(pd.to_datetime(column.to_pandas(), utc=True)), True
    if pa.types.is_duration(column.type):
        return column.to_pandas().dt.total_seconds().to_numpy(), True
    present = pc.drop_null(column)
    if not (is_text(column) and len(present)):
        return _floats(column), False
    sample = present.take(np.arange(0, len(present), -(-len(present) // SAMPLE)))
    if np.isfinite(numbers_in(sample, mark := _own_mark(sample, mark))).mean() > 0.5:
        return numbers_in(column, mark), False
    if pc.any(lacks_date := pc.match_substring_regex(column, ONLY_A_CLOCK)).as_py():
        raise BadCell(column, lacks_date, "has no date. Join the date and the time in one column.")
    with warnings.catch_warnings(action="ignore"):  # pandas warns of each order that it tries
        return _dates_in(column, sample.to_pandas()), True


def _own_mark(sample: Any, usual: DecimalMark) -> DecimalMark:
    shown = decimal_mark(sample.to_pylist(), "")
    return shown if shown.proven else usual


def _dates_in(column: Any, sample: pd.Series) -> np.ndarray:
    """Return the seconds of dates that are text.

    01/02/2026 is read in the way that makes the log jump the least. The wrong way would put a
    month between two days.
    """
    day_first = min([False, True], key=lambda order: _distance(_parsed(sample, "mixed", order)))
    example = sample.iloc[len(sample) // 2]
    form = pd.tseries.api.guess_datetime_format(example, dayfirst=day_first) or "mixed"
    parts = []
    for first in range(0, len(column), AT_A_TIME):
        texts = column.slice(first, AT_A_TIME).to_pandas()
        seconds = _parsed(texts, form, day_first)
        unlike = np.isnan(seconds)  # as a midnight that is written without its time
        seconds[unlike] = _parsed(texts[unlike], "mixed", day_first)
        parts.append(seconds)
    return np.concatenate(parts)


def _parsed(texts: pd.Series, form: str, day_first: bool) -> np.ndarray:
    return _seconds(
        pd.to_datetime(texts, format=form, dayfirst=day_first, utc=True, errors="coerce")
    )


def _seconds(stamps: pd.Series) -> np.ndarray:
    return np.array((stamps - pd.Timestamp(0, tz="UTC").as_unit("s")).dt.total_seconds())


def _distance(seconds: np.ndarray) -> float:
    return float(abs(np.diff(seconds[np.isfinite(seconds)])).sum())


def _matches(text: Any, sign: str) -> Any:
    return pc.match_substring_regex(text, f"^(?:{NUMBER[sign].pattern})$")


def _floats(column: Any) -> np.ndarray:
    return np.array(pc.cast(column, pa.float64(), safe=False).to_numpy(zero_copy_only=False))
