"""Make every environment in the command's directory, although a simulator may move to another."""

import os
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

_home: Path | None = None  # the working directory when the present task began


@contextmanager
def returning_home() -> Iterator[None]:
    """Run a task, and undo any change of the working directory that it makes."""
    global _home
    outer_home, _home = _home, Path.cwd()
    try:
        yield
    finally:
        os.chdir(_home)
        _home = outer_home


def go_home() -> None:
    """Move to the directory in which the present task began. Outside a task, do nothing."""
    if _home:
        os.chdir(_home)


def visiting_home() -> "chdir[Path]":
    """Return a context that runs in that directory, and then moves back to the simulator's."""
    return chdir(_home or Path())
