"""What fedrac shows on a terminal: progress, scores, and users' text without its control codes."""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic
from typing import Any, TextIO

# All control characters but the tab and the line feed, and those that reverse the text's direction.
CONTROL_CODE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


SECONDS_BETWEEN_LINES = 2.0

Show = Callable[[int, str], None]  # how many are done, and a few words on the latest


def escape_controls(text: str) -> str:
    r"""Return `text` with each control code spelled out, as in \x1b."""
    return CONTROL_CODE.sub(lambda code: code[0].encode("unicode_escape").decode(), text)


def escape_record(record: logging.LogRecord) -> bool:
    """Spell out the control codes in a log's message. It is a filter that lets every record by."""
    record.msg = escape_controls(record.getMessage())
    record.args = ()
    return True


class EscapingStream:
    """A text stream that spells out the control codes in whatever is written to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(escape_controls(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def each_warning_once() -> Iterator[None]:
    """Drop any message that fedrac's log has already shown inside this block."""
    log = logging.getLogger("fedrac")
    said = dict[str, logging.LogRecord]()

    def is_new(record: logging.LogRecord) -> bool:
        return said.setdefault(record.getMessage(), record) is record

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


@contextmanager
def progress_display(unit: str, done: int, total: int, visible: bool = True) -> Iterator[Show]:
    """Yield a function that shows progress: as a bar on a terminal, and as lines elsewhere.

    Args:
        unit: What is counted, such as "round".
        done: How many are done already.
        total: How many there are in all.
        visible: Whether to show anything.
    """
    if not visible:
        yield lambda done, note: None
        return
    time_left = _estimator(total)
    with (_bar if sys.stderr.isatty() else _lines)(unit, done, total) as show:
        yield lambda done, note: show(done, f"{note}  {time_left(done)}".strip())


def score(value: float) -> str:
    """Return a score as text, with at least two significant digits in any unit."""
    if 0 < abs(value) < 0.01:
        return f"{value:.3g}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3f}"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _estimator(total: int) -> Callable[[int], str]:
    """Return a function that estimates the time left, ignoring the slow first result."""
    first: list[tuple[int, float]] = []

    def time_left(done: int) -> str:
        if not first:
            first.append((done, monotonic()))
        since_done, since = first[0]
        if done in (since_done, total):
            return ""
        return f"{duration((monotonic() - since) / (done - since_done) * (total - done))} left"

    return time_left


@contextmanager
def _bar(unit: str, done: int, total: int) -> Iterator[Show]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = (
        unit,
        MofNCompleteColumn(),
        BarColumn(),
        TextColumn("{task.description}", markup=False),
    )
    console = Console(stderr=True)
    with Progress(*columns, console=console, redirect_stdout=False, refresh_per_second=4) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda done, note: bar.update(task, completed=done, description=note)


@contextmanager
def _lines(unit: str, done: int, total: int) -> Iterator[Show]:
    due = 0.0

    def show(done: int, note: str) -> None:
        nonlocal due
        if monotonic() >= due or done == total:
            due = monotonic() + SECONDS_BETWEEN_LINES
            print(f"{unit} {done}/{total}  {note}", file=sys.stderr, flush=True)

    yield show
