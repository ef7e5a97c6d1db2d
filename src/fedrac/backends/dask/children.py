"""On a Dask worker: a warm child process for each thread that has work.

Jobs never run in the worker itself. There, threads would share global generators and SUMO, an
earlier user of JAX would have fixed its threads, and a hung environment would end the worker.
"""

import asyncio
import multiprocessing
import pickle
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fedrac.backends.dask.bundle import Bundle, Unpacked
from fedrac.backends.dask.connection import Versions, refuse_other_versions
from fedrac.backends.pool import POLL_SECONDS, Pool
from fedrac.core.errors import BadInput

IDLE_SECONDS = 3600  # children whose coordinator was killed end after this


class Home(NamedTuple):
    worker: str
    child: int


class Children:
    """The processes in which one Dask worker runs one run's jobs."""

    def __init__(
        self, key: tuple[str, str], unpacked: Unpacked, build: bytes, simulators: Versions
    ) -> None:
        self._key = key
        self.root = unpacked.root
        self._build = partial(_Handler, unpacked, build, simulators, key[1])
        self._children: list[Pool] = []
        self._busy: set[int] = set()
        self._change = threading.Condition()
        self._exits = ExitStack()
        self._released = False
        self._steward = threading.Thread(target=self._stay_while_needed, daemon=True)
        self._steward.start()

    def run(self, job: bytes, home: int | None) -> tuple[int, Any]:
        with self._child(home) as child:
            [(_, _, result)] = self._children[child].run([job])
        return child, result

    def release(self) -> None:
        """Return when the children, and all that they started, have ended."""
        with self._change:
            self._released = True
            self._change.notify_all()
        self._steward.join()

    @contextmanager
    def _child(self, home: int | None) -> Iterator[int]:
        with self._change:
            if self._released:
                raise CancelledError
            if home is None or home >= len(self._children):
                home = min(set(range(len(self._children) + 1)) - self._busy)
            if home == len(self._children):
                self._children.append(self._exits.enter_context(Pool(1, self._build)))
            self._change.wait_for(lambda: home not in self._busy)
            self._busy.add(home)
        try:
            yield home
        finally:
            with self._change:
                self._busy.remove(home)
                self._change.notify_all()

    def _stay_while_needed(self) -> None:
        with self._change:
            while not self._released and (self._change.wait(IDLE_SECONDS) or self._busy):
                pass
            del _by_run[self._key]
            self._released = True
            while self._busy:  # nobody waits for these jobs any more
                for child in self._busy:
                    self._children[child].abandon()
                self._change.wait(POLL_SECONDS)
            self._exits.close()
            shutil.rmtree(self.root, ignore_errors=True)


_by_run: dict[tuple[str, str], Children] = {}


def install(
    name: str, bundle: Bundle, build: bytes, simulators: Versions, dask_worker: Any
) -> None:
    """Set a Dask worker up for the run `name`, with its files."""
    if (key := (name, dask_worker.address)) not in _by_run:
        # Python denies children to a nanny's worker, lest they be orphaned. Ours die with it.
        multiprocessing.current_process().daemon = False
        root = Path(tempfile.mkdtemp(prefix="fedrac-", dir=dask_worker.local_directory)).resolve()
        _by_run[key] = Children(key, bundle.unpack(root), build, simulators)


async def release(name: str, dask_worker: Any) -> None:
    if children := _by_run.get((name, dask_worker.address)):
        await asyncio.to_thread(children.release)


async def ask(name: str, question: Callable[..., Any], *arguments: Any, dask_worker: Any) -> Any:
    """Return what `question` says of the folder of the run's files on this worker, or None."""
    if children := _by_run.get((name, dask_worker.address)):
        return await asyncio.to_thread(question, children.root, *arguments)
    return None


def work(name: str, job: bytes, child: int | None) -> tuple[Home, Any]:
    """Run a job, and return where it ran and its result, which is None before `install`."""
    from distributed import get_worker

    worker = get_worker().address
    children = _by_run.get((name, worker))
    child, result = children.run(job, child) if children else (0, None)
    return Home(worker, child), result


class _Handler:
    """Runs jobs in a child, the only place where the user's modules can be unpickled."""

    def __init__(self, unpacked: Unpacked, build: bytes, simulators: Versions, worker: str) -> None:
        refuse_other_versions(simulators, worker)
        sys.path[:0] = unpacked.import_paths
        self._unpacked = unpacked
        self._build = build
        self._answer: Callable[[Any], Any] | None = None

    def __call__(self, job: bytes) -> Any:
        try:
            self._answer = self._answer or pickle.loads(self._build)(self._unpacked)
            unpacked = pickle.loads(job)
        except ImportError as error:
            return BadInput(f"{error}. Install it there.")
        except BadInput as error:
            return error
        return self._answer(unpacked)

    def close(self) -> None:
        getattr(self._answer, "close", lambda: None)()
