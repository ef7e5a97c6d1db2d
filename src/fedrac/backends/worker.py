"""A worker process: it answers jobs until the parent stops, and tells how busy they kept it.

A worker that hangs or crashes cannot tidy up, and nor can a parent that is killed. So on Linux a
reaper stands between them. It adopts every orphan among the worker's descendants, even one that
left for a session of its own, and ends them all when either the worker or the parent ends.
"""

import ctypes
import gc
import os
import pickle
import resource
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from time import monotonic
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle
import psutil

from fedrac.core.runtime import spare_bytes
from fedrac.rollouts.hardware_guard import guarded
from fedrac.rollouts.watchdog import report_to

SPARE_SECONDS = 10  # to reach `close`, after which the reaper counts the closing time

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
SECONDS_OF_GRACE = 1  # between SIGTERM and SIGKILL
BY_SIGNAL = 128  # the exit code is this plus the signal that ended the worker, as in a shell

LEAST_SECONDS = 2  # of waiting, which is about what a worker takes to start
MOST_WORKERS = 64
RESIDENT_UNIT = 1 if sys.platform == "darwin" else 1024


def serve(jobs_pipe: int, last_words_pipe: int, parent: int, closing_time: float) -> None:
    """Answer jobs in this worker until the parent sends an empty list of them.

    The first message builds the function that answers them. With a `closing_time`, the open
    environment is closed even if this process is told to stop.
    """
    jobs = Connection(jobs_pipe)
    last_words = Connection(last_words_pipe, readable=False)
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
    # JAX objects to any fork, though an environment's children have no use for JAX.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called")
    ForkingPickler.reducer_override = _scripts_code_by_value  # type: ignore[method-assign]


def _scripts_code_by_value(_pickler: object, value: Any, /) -> Any:
    """Pickle what the user's script defines by value, as no child can import it."""
    if isinstance(value, FunctionType | type) and value.__module__ == "__main__":
        return pickle.loads, (cloudpickle.dumps(value),)
    return NotImplemented


def fork_worker(parent: int, pipes: Iterable[Connection], notice: float = 0) -> None:
    """Return in the worker. SIGTERM to the calling process then ends it, and all it started.

    With `notice`, the worker is first asked to stop, and has that many seconds to do so.
    """
    os.setpgid(0, 0)  # the parent ends this group too, which is all that other systems get
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # the new group may still write to the terminal
    if sys.platform != "linux":
        threading.Thread(target=_end_group_after, args=(parent, notice), daemon=True).start()
        return
    awaited = {signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM}
    reaper = os.getpid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    _when_orphaned(parent, signal.SIGTERM)
    if not (worker := os.fork()):
        _when_orphaned(reaper, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, awaited)
        return
    for pipe in pipes:
        pipe.close()
    while (code := dict(_ended()).get(worker)) is None:
        if (sign := signal.sigwait(awaited)) == signal.SIGCHLD:
            continue
        if sign == signal.SIGALRM or not notice:
            os.kill(worker, signal.SIGKILL)
        elif not signal.getitimer(signal.ITIMER_REAL)[0]:
            signal.setitimer(signal.ITIMER_REAL, notice)
            os.kill(worker, signal.SIGTERM)
            os.kill(worker, signal.SIGCONT)
    _end_orphans()
    os._exit(code if code >= 0 else BY_SIGNAL - code)


def _when_orphaned(parent: int, sign: int) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, sign)
    if os.getppid() != parent:
        os._exit(1)


def _end_group_after(parent: int, notice: float) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    if notice:
        os.killpg(0, signal.SIGTERM)
        time.sleep(notice)
    os.killpg(0, signal.SIGKILL)


def _ended() -> Iterator[tuple[int, int]]:
    """Collect the children that have ended: each one's id and exit code."""
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            yield child[0], os.waitstatus_to_exitcode(child[1])


def _end_orphans() -> None:
    """End every child. As each ends, its own children are adopted and ended in turn."""
    deadline = time.monotonic() + SECONDS_OF_GRACE
    asked = set[int]()
    while orphans := set(_children()):
        late = time.monotonic() > deadline
        for orphan in orphans if late else orphans - asked:
            os.kill(orphan, signal.SIGKILL if late else signal.SIGTERM)
        asked |= orphans
        time.sleep(0.01)
        list(_ended())


def _children() -> Iterator[int]:
    """Yield the children that this process may signal."""
    for child in psutil.Process().children():
        with suppress(OSError):
            os.kill(child.pid, 0)
            yield child.pid


class Usage(NamedTuple):
    """What a worker has used, over one job or many."""

    computed: float = 0.0  # seconds
    waited: float = 0.0
    resident: int = 0  # bytes, at the most

    def plus(self, other: "Usage") -> "Usage":
        resident = max(self.resident, other.resident)
        return Usage(self.computed + other.computed, self.waited + other.waited, resident)

    def workers_kept_busy(self, cores: int) -> int:
        """Return how many workers would fill the `cores`, in at most half of the memory."""
        if self.waited < max(LEAST_SECONDS, self.computed):
            return 0
        for_each_core = int(1 + self.waited / max(self.computed, 1e-3))
        in_memory = spare_bytes() // (2 * self.resident)
        return min(cores * for_each_core, in_memory, MOST_WORKERS)


def with_usage(answer: Callable[[Any], Any], job: Any) -> tuple[Any, Usage]:
    """Answer a job, and return its result with what that used."""
    before = resource.getrusage(resource.RUSAGE_SELF)
    started = monotonic()
    result = answer(job)
    after = resource.getrusage(resource.RUSAGE_SELF)
    computed = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    # On a crowded machine it is also off the core for long, but not by its own choice.
    chose_to = after.ru_nvcsw - before.ru_nvcsw > after.ru_nivcsw - before.ru_nivcsw
    waited = max(0, monotonic() - started - computed) * chose_to
    return result, Usage(computed, waited, after.ru_maxrss * RESIDENT_UNIT)
