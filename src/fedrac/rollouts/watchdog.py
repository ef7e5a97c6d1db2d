"""End the process, with a traceback, when an environment hangs.

The timer is a C thread, so it fires even while a stuck extension holds the interpreter's lock.
"""

import faulthandler
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

TIMEOUT_BANNER = "Timeout ("  # how faulthandler begins

_destination = 2  # standard error


def report_to(descriptor: int) -> None:
    """Send the tracebacks of hangs and of crashes to this file descriptor."""
    global _destination
    _destination = descriptor
    faulthandler.enable(descriptor, all_threads=False)


@contextmanager
def watch(seconds: float) -> Iterator[Callable[[], None]]:
    """Yield a function that must be called at least once every `seconds`."""
    slack = seconds / 10  # setting the timer starts a thread, which is too dear for every step
    next_reset = 0.0

    def still_alive() -> None:
        nonlocal next_reset
        if (now := monotonic()) >= next_reset:
            next_reset = now + slack
            faulthandler.dump_traceback_later(seconds + slack, exit=True, file=_destination)

    still_alive()
    try:
        yield still_alive
    finally:
        faulthandler.cancel_dump_traceback_later()
