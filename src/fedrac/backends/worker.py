"""The life of a worker process: answer jobs until the parent stops, however it stops."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import warnings
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle

from fedrac.backends.autoscale import with_usage
from fedrac.backends.reaper import fork_worker
from fedrac.rollouts.hardware_guard import guarded
from fedrac.rollouts.watchdog import report_to

SPARE_SECONDS = 10  # to reach `close`, after which the reaper counts the closing time


def serve(jobs: Connection, last_words: Connection, parent: int, closing_time: float) -> None:
    """Answer jobs in this worker until the parent sends an empty list of them.

    The first message builds the function that answers them. With a `closing_time`, the open
    environment is closed even if this process is told to stop.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    fork_worker(parent, (jobs, last_words), closing_time and closing_time + SPARE_SECONDS)
    signal.signal(signal.SIGINT, lambda *_: None)  # so that programs it starts do not ignore it
    _allow_children()
    with suppress(AttributeError, OSError):
        # A worker that wakes must not push the parent aside before it has fed the others.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    report_to(last_words.fileno())
    os.dup2(2, 1)  # an environment's prints must not mix with the command's results
    if closing_time:
        guarded(partial(_answer_jobs, jobs), closing_time)
    else:
        _answer_jobs(jobs)
    os._exit(0)  # no waiting for threads that an environment left behind


def _answer_jobs(jobs: Connection) -> None:
    with suppress(EOFError, ConnectionError):
        gc.disable()  # imports make much that lives for good, and next to no garbage
        answer = jobs.recv()()
        gc.freeze()
        gc.enable()
        while batch := jobs.recv():
            for job in batch:
                reply = with_usage(answer, job)
                sys.stdout.flush()
                jobs.send_bytes(pickle.dumps(reply, pickle.HIGHEST_PROTOCOL))
        getattr(answer, "close", lambda: None)()


def _allow_children() -> None:
    """Let an environment start processes as it would in a script of its own."""
    multiprocessing.set_start_method(None, force=True)  # it was loky's
    # JAX objects to any fork, though an environment's children have no use for JAX.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called")
    ForkingPickler.reducer_override = _scripts_code_by_value  # type: ignore[method-assign]


def _scripts_code_by_value(_pickler: object, value: Any, /) -> Any:
    """Pickle what the user's script defines by value, as no child can import it."""
    if isinstance(value, FunctionType | type) and value.__module__ == "__main__":
        return pickle.loads, (cloudpickle.dumps(value),)
    return NotImplemented
