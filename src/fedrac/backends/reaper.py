"""Stand between a worker and its parent, so that nothing the worker started outlives it.

A worker that hangs or crashes cannot tidy up, and nor can a parent that is killed. On Linux, the
reaper adopts every orphan among the worker's descendants, even one that left for a session of its
own, and ends them all when either the worker or the parent ends.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
SECONDS_OF_GRACE = 1  # between SIGTERM and SIGKILL
BY_SIGNAL = 128  # the exit code is this plus the signal that ended the worker, as in a shell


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
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                os.kill(int(path.name), 0)
                yield int(path.name)
