"""Give a whole run to one worker: quickly at first, and safely if that worker is lost."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

from fedrac.backends import OpenBackend
from fedrac.backends.local import inline, processes
from fedrac.backends.pool import Crash
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.plugins import users_traceback

log = logging.getLogger("fedrac")

WARNINGS_PER_RUN = 3  # the metrics name every client that was left out

Results = Iterator[tuple[int, Any, Any]]  # a job's index, its worker and its result


class Ending(NamedTuple):
    error: str | None = None
    warnings: Sequence[str] = ()


def attempt(train: Callable[[OpenBackend], object], isolated: bool) -> Ending:
    """Run `train` in this worker, and return how it ended.

    If `isolated`, its clients run in a second process, so one that hangs or crashes is only left
    out.
    """
    error = None
    heard = BufferingHandler(capacity=sys.maxsize)
    log.addHandler(heard)
    try:
        train(partial(processes, workers=1) if isolated else inline)
    except (BadInput, RunFailed) as problem:
        error = str(problem)
    except Exception as problem:
        error = users_traceback(problem)
    finally:
        log.removeHandler(heard)
    return Ending(error, [record.getMessage() for record in heard.buffer[:WARNINGS_PER_RUN]])


def with_isolation_if_lost(run: Callable[[list[Any]], Results], jobs: Sequence[Any]) -> Results:
    """Yield what `run` makes of (job, isolated) pairs. Retry a job that took its worker down."""
    lost = []
    for index, worker, result in run([(job, False) for job in jobs]):
        if isinstance(result, Crash):
            lost.append(index)
        else:
            yield index, worker, result
    for place, worker, result in run([(jobs[index], True) for index in lost]):
        yield lost[place], worker, result


def lost_in(crash: Crash) -> Ending:
    return Ending(f"The run was lost: {crash.cause}.\n{crash.traceback}".rstrip())
