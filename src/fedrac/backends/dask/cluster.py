"""A Dask cluster with a Pool's interface: workers can be addressed, lost and added."""

import logging
import queue
import secrets
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from fedrac.backends.dask import children
from fedrac.backends.dask.bundle import Bundle, Unpacked
from fedrac.backends.dask.children import Home
from fedrac.backends.dask.connection import (
    Versions,
    agreed_versions,
    check_scheduler,
    check_workers,
    connected,
)
from fedrac.backends.local import make_host
from fedrac.backends.pool import pickled, routed
from fedrac.backends.registrations import with_users_ids
from fedrac.config import Config
from fedrac.core.errors import BadInput, RunFailed
from fedrac.federation.outcomes import Failure, Outcome
from fedrac.federation.tasks import Backend, Task
from fedrac.population.clients import Params

log = logging.getLogger("fedrac")

POLL_SECONDS = 1
SECONDS_TO_FETCH = 120

Build = Callable[[Unpacked], Callable[[Any], Any]]


@contextmanager
def open_cluster(scheduler: Any, bundle: Bundle, build: Build) -> Iterator["Cluster"]:
    """Yield a cluster on which each process calls `build` once, and its result on every job."""
    with connected(scheduler) as client:
        check_scheduler(client)
        cluster = Cluster(client, bundle, pickled(build))
        try:
            cluster.install(cluster.live_workers())
            yield cluster
        finally:
            if client.status == "running":
                with suppress(OSError):
                    client.run(children.release, cluster.name, on_error="ignore")


class Cluster:
    """Runs one run's jobs on a Dask cluster's workers."""

    def __init__(self, client: Any, bundle: Bundle, build: bytes) -> None:
        self.name = f"fedrac-{secrets.token_hex(8)}"
        self._client = client
        self._bundle = bundle
        self._build = build
        self._simulators: Versions = {}
        self._had_no_workers = False

    def run(
        self, jobs: Sequence[Any], homes: Mapping[int, Home] | None = None
    ) -> Iterator[tuple[int, Home, Any]]:
        """Yield (job's index, where it ran, result) as jobs end. Dask reruns a lost worker's."""
        from distributed import KilledWorker

        try:
            yield from self._run(list(map(pickled, jobs)), dict(homes or {}))
        except KilledWorker as error:
            raise RunFailed(
                f"Dask gave up on a task, as its workers kept dying. The last was "
                f"{error.last_worker.address}; its log says why. The run can be resumed."
            ) from error
        except (CancelledError, OSError) as error:
            raise RunFailed(
                f"The Dask scheduler was lost ({error}). The run can be resumed."
            ) from error

    def install(self, workers: Sequence[str]) -> None:
        if not workers:
            return
        check_workers(self._client, workers)
        self._simulators = agreed_versions(self._client, workers, self._simulators)
        arguments = self.name, self._bundle, self._build, self._simulators
        replies = self._client.run(children.install, *arguments, workers=workers, on_error="return")
        for worker, error in replies.items():
            if error and worker in self.live_workers():
                raise RunFailed(f"The Dask worker at {worker} cannot be set up: {error!r}")

    def ask_workers(self, question: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Return each worker's answer to `question` about its folder. One that fails has none."""
        replies = self._client.run(children.ask, self.name, question, *arguments, on_error="ignore")
        return [reply for reply in replies.values() if reply is not None]

    def live_workers(self) -> list[str]:
        if self._client.status != "running":
            raise ConnectionError("the connection closed")
        workers = list(self._client.nthreads())
        if not (workers or self._had_no_workers):
            log.warning(f"Waiting for a worker: dask worker {self._client.scheduler.address}")
        self._had_no_workers = not workers
        return workers

    def _run(self, jobs: list[bytes], homes: dict[int, Home]) -> Iterator[tuple[int, Home, Any]]:
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        running: dict[Any, int] = {}
        newcomers: dict[str, set[Any]] = {}  # with the futures sent before each was set up

        def submit(job: int) -> None:
            future = self._submit(jobs[job], homes.get(job))
            running[future] = job
            future.add_done_callback(ended.put)

        def move_orphans() -> None:
            """A loose tie would let Dask steal a job from its home, and a strict one never ends."""
            present = self.live_workers()
            for future, job in list(running.items()):
                if job in homes and homes[job].worker not in present:
                    del running[future], homes[job]
                    future.cancel()
                    submit(job)

        for job in range(len(jobs)):
            submit(job)
        while running:
            try:
                future = ended.get(timeout=POLL_SECONDS)
                if future not in running:
                    continue
                home, result = future.result(SECONDS_TO_FETCH)
            except queue.Empty:
                move_orphans()
                continue
            except TimeoutError:  # its worker died with the result
                ended.put(future)
                move_orphans()
                continue
            job = running.pop(future)
            if result is None:
                if future not in newcomers.get(home.worker, ()):
                    newcomers[home.worker] = set(running)
                    self.install([home.worker])
                submit(job)
            elif isinstance(result, BadInput):
                raise BadInput(f"On the Dask worker at {home.worker}: {result}")
            else:
                yield job, home, result

    def _submit(self, job: bytes, home: Home | None) -> Any:
        workers, child = ([home.worker], home.child) if home else (None, None)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(
                children.work, self.name, job, child, workers=workers, pure=False
            )


@contextmanager
def on_cluster(config: Config, clients: Sequence[Params], scheduler: Any) -> Iterator[Backend]:
    """Yield a backend on a Dask cluster. `scheduler` is an address or a Dask client."""
    bundle = Bundle()
    bundle.add_environment(config, clients)
    build = with_users_ids(partial(_host, config, clients), [config])
    with open_cluster(scheduler, bundle, build) as cluster:
        yield routed(cluster.run, _located)


def _host(
    config: Config, clients: Sequence[Params], unpacked: Unpacked
) -> Callable[[Task], Outcome]:
    return make_host(unpacked.config(config), list(map(unpacked.params, clients)))


def _located(failure: Failure, home: Home) -> Failure:
    where = f"This happened on the Dask worker at {home.worker}."
    return replace(failure, detail=f"{failure.detail}\n{where}".lstrip())
