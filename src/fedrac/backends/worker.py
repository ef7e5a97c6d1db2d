"""The life of a worker process: answer jobs until the parent stops, however it stops."""

import ctypes
import gc
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from fedrac.rollouts.watchdog import report_to

PR_SET_PDEATHSIG = 1


def serve(jobs: Connection, last_words: Connection, parent: int) -> None:
    """The first message builds the function that answers the others. None ends the loop."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    _die_with(parent)
    with suppress(AttributeError, OSError):
        # A worker that wakes must not push the parent aside before it has fed the others.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    report_to(last_words.fileno())
    os.dup2(2, 1)  # an environment's prints must not mix with the command's results
    with suppress(EOFError, ConnectionError):
        gc.disable()  # imports make much that lives for good, and next to no garbage
        answer = jobs.recv()()
        gc.freeze()
        gc.enable()
        while (job := jobs.recv()) is not None:
            result = answer(job)
            sys.stdout.flush()
            jobs.send(result)
        getattr(answer, "close", lambda: None)()
    os._exit(0)  # no waiting for threads that an environment left behind


def _die_with(parent: int) -> None:
    if sys.platform == "linux":  # works even while an extension holds the interpreter's lock
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

    def wait_for_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()
