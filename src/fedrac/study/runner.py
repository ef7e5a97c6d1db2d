"""Finish a study's runs: each whole on one worker, and none stopping another."""

import logging
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

from fedrac.backends.local import inline
from fedrac.backends.pool import Crash, Pool, count_workers, pickled
from fedrac.backends.registrations import with_users_ids
from fedrac.config import Config
from fedrac.config.base import Tag, tagged, values_of
from fedrac.core.errors import BadInput
from fedrac.core.terminal import progress_display
from fedrac.federation.server.initial import initial_state
from fedrac.runs.loop import coordinator_for, first_state
from fedrac.runs.remote import run_remotely
from fedrac.runs.resolve import resolve
from fedrac.runs.run_job import Ending, Results, attempt, lost_in, with_isolation_if_lost
from fedrac.runs.train import carry_on, choose_backend, start
from fedrac.store.folder import RunFolder
from fedrac.study.arms import in_arm
from fedrac.study.folder import clear_failure, write_failure
from fedrac.study.plan import Job
from fedrac.study.replay import Episodes, play_episodes

log = logging.getLogger("fedrac")

SECONDS_BETWEEN_LOOKS = {True: 1.0, False: 15.0}  # on a terminal, and in a log

Endings = Iterator[tuple[int, Ending]]  # by the job's index


@contextmanager
def launched(jobs: Sequence[Job], workers: int | None, scheduler: Any) -> Iterator[Endings]:
    """Try each arm's environment on entry. The runs start when their endings are asked for."""
    choose_backend(workers, scheduler)  # refuses both at once
    size = count_workers(workers, len(jobs))
    if not jobs:
        yield iter(())
    elif scheduler is not None:
        with closing(run_remotely(scheduler, [(job.config, job.path) for job in jobs])) as endings:
            yield endings
    else:
        with Pool(size, with_users_ids(_worker, (job.config for job in jobs))) as pool:
            trials = list({job.arm: job for job in jobs}.values())
            for index, _, problem in _run_each(pool, _try_out, trials):
                if isinstance(problem, str):
                    raise BadInput(in_arm(trials[index].arm, problem))
            yield _run_locally(pool, jobs)


def replay_in_workers(workers: int | None, configs: Sequence[Config]) -> list[Episodes]:
    """Return the episodes of each of `configs`. There are none if its worker hangs or dies."""
    played: list[Episodes] = [[] for _ in configs]
    with Pool(count_workers(workers, len(configs)), with_users_ids(_worker, configs)) as pool:
        for index, _, episodes in _run_each(pool, play_episodes, configs):
            if not isinstance(episodes, Crash):
                played[index] = episodes
    return played


def follow(jobs: Sequence[Job], endings: Endings, finished: int, progress: bool) -> list[str]:
    """Wait for `jobs`, note their failures, and return their warnings.

    `finished` counts the study's other runs, which need no work.
    """
    ended: dict[int, str | None] = {}
    told: dict[str, str] = {}

    def standing() -> tuple[int, str]:
        rounds = sum(
            job.config.federation.rounds if index in ended else _rounds_logged(job)
            for index, job in enumerate(jobs)
        )
        failed = sum(error is not None for error in list(ended.values()))
        runs = f"{finished + len(ended) - failed}/{finished + len(jobs)} runs done"
        return rounds, f"{runs}, {failed} failed" if failed else runs

    for job in jobs:
        clear_failure(job.path)
    total = sum(job.config.federation.rounds for job in jobs)
    with _watching(standing, total, progress and bool(jobs)):
        for index, (error, warnings) in endings:
            ended[index] = error
            job = jobs[index]
            for warning in (warning for warning in warnings if warning not in told):
                told[warning] = in_arm(job.arm, warning)
                log.warning(told[warning])
            if error is not None:
                write_failure(job.path, error)
                log.warning(f"'{job.arm}' failed on seed {job.config.seed}: {error}")
    return list(told.values())


@contextmanager
def _watching(standing: Callable[[], tuple[int, str]], total: int, visible: bool) -> Iterator[None]:
    """Show progress by counting the rounds on disk, as a worker is silent until its run ends."""
    if not visible:
        yield
        return
    stop = threading.Event()
    at_first, _ = standing()
    with progress_display("round", at_first, total) as show:

        def watch() -> None:
            while not stop.wait(SECONDS_BETWEEN_LOOKS[sys.stderr.isatty()]):
                if at_first < (now := standing())[0] < total:
                    show(*now)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            stop.set()
            watcher.join()
        show(*standing())


def _rounds_logged(job: Job) -> int:
    try:
        return RunFolder(job.path).metrics.read_bytes().count(b"\n")
    except OSError:
        return 0


def _run_locally(pool: Pool, jobs: Sequence[Job]) -> Endings:
    for index, _, result in with_isolation_if_lost(partial(_run_each, pool, _finish), jobs):
        yield index, lost_in(result) if isinstance(result, Crash) else result


def _run_each(pool: Pool, work: Callable[[Any], Any], jobs: Sequence[Any]) -> Results:
    """Run `work` on each job in the pool. A job may hold a notebook's classes."""
    return pool.run([pickled(partial(work, job)) for job in jobs])


def _worker() -> Callable[[bytes], Any]:
    log.addHandler(logging.NullHandler())  # or its warnings would tear the progress bar
    return lambda work: pickle.loads(work)()


def _try_out(job: Job) -> str | None:
    """Return what is wrong with an arm's input. Any other failure is left for its runs to meet."""
    with suppress(Exception):
        try:
            config, clients = resolve(job.config)
            with inline(config, clients) as backend:
                coordinator = coordinator_for(config, clients, backend)
                first_state(coordinator) if config.start_from else initial_state(coordinator.send)
        except BadInput as error:
            return str(error)
    return None


def _finish(work: tuple[Job, bool]) -> Ending:
    job, isolated = work
    if not RunFolder(job.path).holds_a_run():
        return attempt(partial(start, job.config, job.path), isolated)
    # Its files may have moved since the run began, and its settings cannot name all code.
    given = values_of(job.config, [*tagged(Config, Tag.PATH, Tag.CODE), "federation.rounds"])
    return attempt(partial(carry_on, job.path, given), isolated)
