"""warnings.json: what a run was warned of, so that its report can say so long afterwards."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel

from fedrac.core.documents import checked, read_json, write_json
from fedrac.store.folder import RunFolder

FORMAT_VERSION = 1
MOST_WARNINGS = 200
LONGEST_WARNING = 1000


class _Stored(BaseModel):
    warnings: list[str]


class Warnings:
    """The warnings that this thread has logged, each of them once."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._unsaved: dict[str, None] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        """Note a warning, and let every record pass. A traceback is left out."""
        is_wanted = record.levelno >= logging.WARNING and not hasattr(record, "in_metrics")
        if is_wanted and record.thread == self._thread and len(self._unsaved) < MOST_WARNINGS:
            self._unsaved[record.getMessage().partition("\n")[0][:LONGEST_WARNING]] = None
        return True

    def save(self, folder: RunFolder) -> None:
        """Add the new ones to the folder's."""
        if not self._unsaved:
            return
        stored = read_warnings(folder)
        warnings = list(dict.fromkeys([*stored, *self._unsaved]))[:MOST_WARNINGS]
        if warnings != stored:
            write_json(folder.warnings, {"warnings": warnings}, FORMAT_VERSION, folder.is_private)
        self._unsaved.clear()


@contextmanager
def collecting_warnings() -> Iterator[Warnings]:
    """Collect fedrac's warnings while they are shown as usual.

    A filter does this, because a handler would stop Python from printing them by default.
    """
    log = logging.getLogger("fedrac")
    warnings = Warnings()
    log.filters.insert(0, warnings)  # before any filter that drops a repeated warning
    try:
        yield warnings
    finally:
        log.removeFilter(warnings)


def read_warnings(folder: RunFolder) -> list[str]:
    """Return the warnings that a run has stored."""
    if not folder.warnings.is_file():
        return []
    return checked(folder.warnings, read_json(folder.warnings, FORMAT_VERSION), _Stored).warnings
