"""Progress on standard error: a bar on a terminal, and plain lines anywhere else."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic

SECONDS_BETWEEN_LINES = 2.0

Show = Callable[[int, str], None]  # how many are done, and a few words on the latest


@contextmanager
def each_warning_once() -> Iterator[None]:
    log, said = logging.getLogger("fedrac"), dict[str, logging.LogRecord]()

    def is_new(record: logging.LogRecord) -> bool:
        return said.setdefault(record.getMessage(), record) is record

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


@contextmanager
def progress_display(unit: str, done: int, total: int, visible: bool = True) -> Iterator[Show]:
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
    """The clock starts at the first result, because that one also pays for compiling."""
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
