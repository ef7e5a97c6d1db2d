"""Worker processes that can each be addressed, lost and replaced."""

import json
import multiprocessing.process
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import wait
from time import monotonic
from typing import Any, Self

import cloudpickle
import loky

from fedrac.backends.worker import BY_SIGNAL, Usage
from fedrac.core.errors import BadInput
from fedrac.core.plugins import PACKAGE
from fedrac.core.runtime import ONE_THREAD
from fedrac.federation.outcomes import Failure, Outcome, Report
from fedrac.federation.start_tasks import StartTask
from fedrac.federation.tasks import Backend, Collect, Sum, Task, Train
from fedrac.rollouts.watchdog import TIMEOUT_BANNER

ATTEMPTS = 3  # a job that kills this many workers is itself to blame
POLL_SECONDS = 0.5
MAX_WORKERS = 1024
SECONDS_TO_CLOSE = 5
FIRST_DIRECTORY = getattr(multiprocessing.process, "ORIGINAL_DIR", None) or ""
STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)

# A fresh interpreter that never imports the user's script, which so needs no guard. Its imports
# make much that lives for good, and next to no garbage.
WORKER = (
    "import gc, json, sys; gc.disable(); sys.path, sys.argv, *rest = json.loads(sys.argv[1]); "
    "from fedrac.backends.worker import serve; serve(*rest)"
)


@dataclass(frozen=True)
class Crash:
    """Stands for the result of a job that hung, or that killed every worker it was given to."""

    cause: str
    traceback: str
    hung: bool


def count_workers(asked: int | None, useful: int) -> int:
    """Return how many workers to start: as asked, or else the cores that this process may use."""
    if asked is not None and not (isinstance(asked, int) and 1 <= asked <= MAX_WORKERS):
        raise BadInput(f"workers is {asked}, but it should be from 1 to {MAX_WORKERS}.")
    return max(1, min(asked or loky.cpu_count(), useful))


def pickled(value: Any) -> bytes:
    """Return `value` as bytes for a local worker, or raise BadInput if it cannot be sent."""
    try:
        return cloudpickle.dumps(value)  # carries lambdas and a notebook's classes
    except (pickle.PicklingError, TypeError) as error:
        raise BadInput(
            f"The environment cannot be sent to a worker: {error}. "
            "Open files, locks and connections inside the function that makes it."
        ) from error


class Pool:
    """Worker processes that run jobs, and are replaced if they die.

    Args:
        size: How many to start.
        build: Each worker calls it once, and then calls its result on every job.
        closing_time: The seconds that a worker which is ended gets to close its environment.
        most: The pool grows up to so many workers, if they mostly wait.
    """

    def __init__(
        self,
        size: int,
        build: Callable[[], Callable[[Any], Any]],
        closing_time: float = 0,
        most: int = 0,
    ) -> None:
        self._new_worker = partial(_Worker, pickled(build), closing_time)
        self._workers = [self._new_worker() for _ in range(size)]
        self._closing_time = closing_time
        self._abandoned = False
        self._most = most
        self._usage = Usage()
        self._cores = loky.cpu_count()

    def run(
        self, jobs: Sequence[Any], homes: Mapping[int, int] | None = None
    ) -> Iterator[tuple[int, int, Any]]:
        """Yield (job's index, worker, result) as jobs end. `homes` ties some jobs to a worker."""
        queues: defaultdict[int | None, deque[int]] = defaultdict(deque)
        for job in range(len(jobs)):
            queues[(homes or {}).get(job)].append(job)
        running: dict[int, deque[int]] = {}
        deaths: Counter[int] = Counter()
        paused = False  # as by Ctrl-Z, after which every busy worker seems to have hung
        while running or any(queues.values()):
            self._grow(len(running) + len(queues[None]))
            for place, worker in enumerate(self._workers):
                if place not in running and (queues[place] or queues[None]):
                    # Its own jobs go together: it never waits for the next, and they share arrays.
                    running[place] = queues.pop(place) or deque([queues[None].popleft()])
                    worker.send([jobs[job] for job in running[place]])
            # A process that an environment forked can hold a dead worker's pipe open, so poll too.
            waited_from = monotonic()
            ready = wait([self._workers[place].jobs for place in running], timeout=POLL_SECONDS)
            paused |= monotonic() - waited_from > 2 * POLL_SECONDS
            for place, batch in list(running.items()):
                worker = self._workers[place]
                if worker.jobs not in ready and (ready or worker.is_alive):
                    continue
                job = batch.popleft()
                result, usage = worker.receive(worker.jobs in ready)
                self._usage = self._usage.plus(usage)
                if isinstance(result, Crash) or not batch:
                    queues[place] = running.pop(place)
                if isinstance(result, Crash) and not self._abandoned:
                    self._workers[place] = self._new_worker()
                    deaths[job] += 1
                    if deaths[job] < ATTEMPTS and (paused or not result.hung):
                        queues[place].appendleft(job)
                        continue
                yield job, place, result

    def _grow(self, jobs: int) -> None:
        if len(self._workers) < min(jobs, self._most):
            size = min(jobs, self._most, self._usage.workers_kept_busy(self._cores))
            while len(self._workers) < size:
                self._workers.append(self._new_worker())

    def abandon(self) -> None:
        """End the running jobs from another thread. Each of them then gives a Crash."""
        self._abandoned = True
        for worker in self._workers:
            worker.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with _ignoring(STOPS if self._closing_time else ()):  # a machine is seen safely closed
            for worker in self._workers:
                worker.send([]) if error_type is None else worker.kill()
            try:
                for worker in self._workers:
                    worker.stop(SECONDS_TO_CLOSE)
            finally:  # Ctrl-C may come while an environment is slow to close
                self.abandon()


class _Worker:
    def __init__(self, build: bytes, closing_time: float) -> None:
        self.jobs, their_jobs = Pipe()
        self._last_words, their_last_words = Pipe(duplex=False)
        pipes = their_jobs.fileno(), their_last_words.fileno()
        path = [folder or FIRST_DIRECTORY for folder in sys.path]  # "" would follow a later chdir
        launch = json.dumps([path, sys.argv, *pipes, os.getpid(), closing_time], default=str)
        with _ignoring([signal.SIGINT]):  # which it inherits, or an early one prints a traceback
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", WORKER, launch],
                stdin=subprocess.DEVNULL,
                pass_fds=pipes,
                env=os.environ | ONE_THREAD,
            )
        their_jobs.close()
        their_last_words.close()
        self._build: bytes | None = build

    @property
    def is_alive(self) -> bool:
        return self.process.poll() is None

    def send(self, batch: list[Any]) -> None:
        with suppress(OSError):  # `receive` finds the death
            if self._build is not None:  # only now, so that workers start side by side
                self.jobs.send_bytes(self._build)
                self._build = None
            self.jobs.send_bytes(pickle.dumps(batch, pickle.HIGHEST_PROTOCOL))

    def receive(self, is_ready: bool) -> tuple[Any, Usage]:
        with suppress(EOFError, OSError):
            if is_ready or self.jobs.poll():
                reply: tuple[Any, Usage] = self.jobs.recv()
                return reply
        self._wait(1)
        words = os.read(self._last_words.fileno(), 65536) if self._last_words.poll() else b""
        self.stop(0)
        return _crash(words.decode(errors="replace"), self.process.returncode), Usage()

    def kill(self) -> None:
        if self.is_alive:
            for sign in (signal.SIGTERM, signal.SIGCONT):  # to its reaper, which may be paused
                with suppress(ProcessLookupError):
                    os.kill(self.process.pid, sign)

    def stop(self, seconds: float) -> None:
        self._wait(seconds)
        self.kill()
        self.process.wait()
        with suppress(ProcessLookupError, PermissionError):  # in case the reaper itself was killed
            os.killpg(self.process.pid, signal.SIGKILL)
        self.jobs.close()
        self._last_words.close()

    def _wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)


def _crash(last_words: str, exit_code: int) -> Crash:
    frames = [line for line in last_words.splitlines() if line.startswith("  File ")]
    ours = (PACKAGE, "<string>", "/multiprocessing/", "/threading.py", "<frozen")
    users = [frame for frame in reversed(frames) if not any(part in frame for part in ours)]
    traceback = "\n".join(["Traceback (most recent call last):", *users]) if users else ""
    if last_words.startswith(TIMEOUT_BANNER):
        return Crash("it hung for longer than population.timeout", traceback, hung=True)
    sign = -exit_code if exit_code < 0 else exit_code - BY_SIGNAL
    how = signal.strsignal(sign) if 0 < sign < signal.NSIG else f"exit code {exit_code}"
    return Crash(f"its process died ({how}) on each of {ATTEMPTS} tries", traceback, hung=False)


@contextmanager
def _ignoring(signals: Sequence[int]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {sign: signal.signal(sign, signal.SIG_IGN) for sign in signals if is_main}
    try:
        yield
    finally:
        for sign, handler in handlers.items():
            signal.signal(sign, handler)


# (jobs, the workers that some are tied to) → (a job's index, its worker, its result)
Runner = Callable[[Sequence[Task], dict[int, Any]], Iterable[tuple[int, Any, Outcome | Crash]]]


def routed(
    run: Runner, annotate: Callable[[Failure, Any], Failure] = lambda failure, worker: failure
) -> Backend:
    """Return a backend that runs tasks through `run`, each on the worker that it needs.

    A pinned task goes to the worker on which its client last trained, or began a masked sum. A
    client whose environment is kept alive trains on the worker that holds it.
    """
    last_trained: dict[int, Any] = {}
    last_masked: dict[int, Any] = {}
    kept_alive: set[int] = set()

    def is_pinned(task: Task) -> bool:
        return task.pinned or (isinstance(task, Train | Collect) and task.client in kept_alive)

    def backend(tasks: Sequence[Task]) -> list[Outcome]:
        last = last_masked if tasks and isinstance(tasks[0], Sum) else last_trained
        homes = {
            j: last[t.client] for j, t in enumerate(tasks) if is_pinned(t) and t.client in last
        }
        outcomes = []
        for job, worker, result in run(tasks, homes):
            if isinstance(tasks[job], Train | Collect | StartTask):
                last_trained[tasks[job].client] = worker
            if tasks[job].step == "advertise":
                last_masked[tasks[job].client] = worker
            if isinstance(result, Report) and result.kept_alive:
                kept_alive.add(result.client)
            if isinstance(result, Crash):
                result = Failure(tasks[job].client, result.cause, result.traceback)
            outcomes.append(annotate(result, worker) if isinstance(result, Failure) else result)
        return outcomes

    return backend
