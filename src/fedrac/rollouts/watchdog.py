"""End the process, with a traceback, when an environment hangs.

The timer is a C thread, so it fires even while a stuck extension holds the interpreter's lock.
"""

import faulthandler
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

TIMEOUT_BANNER = "Timeout ("  # how faulthandler begins

_destination = 2  # standard error
_due = math.inf  # when the present step counts as a hang
_delay = 0.0  # from then to the process's end
_stopping = False
_steps = 0


class Stopped(BaseException):
    """The process is to end. As on Ctrl-C, whatever is under way unwinds."""


def report_to(descriptor: int) -> None:
    """Send the tracebacks of hangs and of crashes to this file descriptor."""
    global _destination
    _destination = descriptor
    faulthandler.enable(descriptor, all_threads=False)


@contextmanager
def watch(seconds: float) -> Iterator[Callable[[], None]]:
    """Yield a function that must be called at least once every `seconds`."""
    global _due, _steps
    _steps += 1
    slack = seconds / 10  # setting the timer starts a thread, which is too dear for every step
    next_reset = 0.0

    def set_timer() -> None:
        global _due
        nonlocal next_reset
        next_reset = monotonic() + slack
        _due = monotonic() + seconds + slack
        faulthandler.dump_traceback_later(seconds + slack + _delay, exit=True, file=_destination)

    def still_alive() -> None:
        global _steps
        _steps += 1
        if _stopping:
            raise Stopped
        if monotonic() >= next_reset:
            set_timer()

    set_timer()
    try:
        yield still_alive
    finally:
        _due = math.inf
        faulthandler.cancel_dump_traceback_later()


def steps_seen() -> int:
    """Return a count that grows with every step of an environment in this process."""
    return _steps


# For a guard that closes the environment first: see hardware_guard.py


def put_off_exit(seconds: float) -> None:
    global _delay
    _delay = seconds


def is_watching() -> bool:
    return _due < math.inf


def is_overdue() -> bool:
    return monotonic() > _due


def report_hang() -> None:
    os.write(_destination, f"{TIMEOUT_BANNER})\n".encode())
    faulthandler.dump_traceback(_destination)


def stop() -> None:
    """Let no further step begin in this process."""
    global _stopping
    _stopping = True


def check_stop() -> None:
    if _stopping:
        raise Stopped
