"""On a Dask worker: a warm child process for each thread that has work.

Jobs never run in the worker itself. There, threads would share global generators and SUMO, an
earlier user of JAX would have fixed its threads, and a hung environment would end the worker.
"""

import multiprocessing
import pickle
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fedrac.backends.dask.luggage import Arrival, Luggage
from fedrac.backends.pool import Pool
from fedrac.errors import BadInput

IDLE_SECONDS = 3600  # a crew whose coordinator was killed goes home after this


class Home(NamedTuple):
    worker: str
    child: int


class Crew:
    def __init__(self, key: tuple[str, str], arrival: Arrival, build: bytes) -> None:
        self._key, self._root = key, arrival.root
        self._build = partial(_Answerer, arrival, build)
        self._children: list[Pool] = []
        self._busy: set[int] = set()
        self._change = threading.Condition()
        self._exits = ExitStack()
        self._dismissed = False
        threading.Thread(target=self._stay_while_needed, daemon=True).start()

    def run(self, job: bytes, home: int | None) -> tuple[int, Any]:
        with self._child(home) as child:
            [(_, _, result)] = self._children[child].run([job])
        return child, result

    def dismiss(self) -> None:
        with self._change:
            self._dismissed = True
            self._change.notify_all()

    @contextmanager
    def _child(self, home: int | None) -> Iterator[int]:
        with self._change:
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
            while not self._dismissed and (self._change.wait(IDLE_SECONDS) or self._busy):
                pass
            del _crews[self._key]
            shutil.rmtree(self._root, ignore_errors=True)  # a whole run stops at its next save
            self._change.wait_for(lambda: not self._busy)
            self._exits.close()


_crews: dict[tuple[str, str], Crew] = {}


def equip(name: str, luggage: Luggage, build: bytes, dask_worker: Any) -> None:
    if (key := (name, dask_worker.address)) not in _crews:
        # Python denies children to a nanny's worker, lest they be orphaned. Ours die with it.
        multiprocessing.current_process().daemon = False
        root = Path(tempfile.mkdtemp(prefix="fedrac-", dir=dask_worker.local_directory)).resolve()
        _crews[key] = Crew(key, luggage.unpack(root), build)


def dismiss(name: str, dask_worker: Any) -> None:
    if crew := _crews.get((name, dask_worker.address)):
        crew.dismiss()


def work(name: str, job: bytes, child: int | None) -> tuple[Home, Any]:
    """The result is None if this worker has yet to be equipped."""
    from distributed import get_worker

    worker = get_worker().address
    crew = _crews.get((name, worker))
    child, result = crew.run(job, child) if crew else (0, None)
    return Home(worker, child), result


class _Answerer:
    """In the child. Only here can the user's modules be imported, so only here is all unpickled."""

    def __init__(self, arrival: Arrival, build: bytes) -> None:
        sys.path[:0] = arrival.import_paths
        self._arrival, self._build = arrival, build
        self._answer: Callable[[Any], Any] | None = None

    def __call__(self, job: bytes) -> Any:
        try:
            self._answer = self._answer or pickle.loads(self._build)(self._arrival)
            unpacked = pickle.loads(job)
        except ImportError as error:
            return BadInput(f"{error}. Install it there.")
        return self._answer(unpacked)

    def close(self) -> None:
        getattr(self._answer, "close", lambda: None)()
