"""Send whole runs to a cluster's workers, and bring their folders back as they go."""

import math
import tempfile
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from fedrac.backends import OpenBackend
from fedrac.backends.dask.bundle import Bundle, Unpacked, visible_files, write_files
from fedrac.backends.dask.cluster import Cluster, open_cluster
from fedrac.backends.pool import Crash
from fedrac.backends.registrations import with_users_ids
from fedrac.config import Config
from fedrac.config.base import Tag, tagged_values, with_values
from fedrac.core.errors import BadInput
from fedrac.core.files import write_atomic
from fedrac.population.clients import Params
from fedrac.population.maps import has_folder_of_maps, map_files
from fedrac.privacy import state
from fedrac.runs.resolve import resolve
from fedrac.runs.run_job import Ending, attempt, lost_in, with_isolation_if_lost
from fedrac.runs.train import carry_on
from fedrac.store.best import starting_checkpoint
from fedrac.store.checkpoint import load_checkpoint
from fedrac.store.folder import RunFolder, locked
from fedrac.store.metrics import CURVES_FOLDER

Files = dict[str, bytes]  # a run's folder, less its settings


Job = tuple[tuple[int, Config, Files], bool]  # a run, and whether to isolate its clients

SECONDS_BETWEEN_FETCHES = 5
FETCHING_SHARE = 0.1  # of the time at most, so large folders are fetched less often
SECONDS_FOR_THE_LAST_FETCH = 15
TRIES_AT_A_COPY = 3


def run_remotely(
    scheduler: Any, jobs: Sequence[tuple[Config, Path]]
) -> Generator[tuple[int, Ending], None, None]:
    """Run or resume each job, write its folder, and yield (its index, its ending) as it ends.

    `scheduler` is an address or a Dask client. A run whose worker is lost starts again from where
    this call found it.
    """
    bundle = Bundle()
    sent: dict[int, tuple[Config, Path]] = {}
    payloads: list[tuple[int, Config, Files]] = []
    for index, (config, path) in enumerate(jobs):
        try:
            config, clients = resolve(config)
            payloads.append((index, _packed(config, clients, bundle), files_of(RunFolder(path))))
            sent[index] = config, path
        except BadInput as refusal:
            yield index, Ending(str(refusal))
    build = with_users_ids(_runner, (config for config, _ in sent.values()))
    homes = Homes(sent)
    with open_cluster(scheduler, bundle, build) as cluster, homes.following(cluster):
        for job, home, result in with_isolation_if_lost(cluster.run, payloads):
            files, (error, warnings) = (
                ({}, lost_in(result)) if isinstance(result, Crash) else result
            )
            homes.finish(index := payloads[job][0], files)
            yield index, Ending(error and f"On the Dask worker at {home.worker}: {error}", warnings)


def _packed(config: Config, clients: Sequence[Params], bundle: Bundle) -> Config:
    """Add all that the run reads to `bundle`. The settings that come back name all of it."""
    population = config.population
    bundle.add_environment(config, clients)
    if population.table:
        bundle.add_file(population.table)
    if config.start_from and (checkpoint := starting_checkpoint(config.start_from)).is_file():
        _add_start(bundle, config.start_from, checkpoint)
    if replayed := config.federation.schedule_from:
        bundle.add_from_folder(replayed, [RunFolder(Path(replayed)).metrics])
    if has_folder_of_maps(population):
        maps = population.maps or str(Path(map_files(config, clients)[0]).parent)  # the cache's
        bundle.add_from_folder(maps, [])
        return with_values(config, {"population.maps": maps})
    return config


def _add_start(bundle: Bundle, start_from: str, checkpoint: Path) -> None:
    """Add the one checkpoint that a run starts from, so that the worker can find no other."""
    if Path(start_from).is_dir():
        bundle.add_from_folder(start_from, [checkpoint])
    else:
        bundle.add_file(start_from)


def _runner(unpacked: Unpacked) -> Callable[[Job], tuple[Files, Ending]]:
    return partial(_run, unpacked)


def _run(unpacked: Unpacked, job: Job) -> tuple[Files, Ending]:
    (index, sent, earlier), isolated = job
    config = unpacked.config(sent)

    def train(backend: OpenBackend) -> None:
        write_files(folder.path, earlier)
        folder.write_config(config)
        carry_on(folder.path, tagged_values(config, Tag.CODE), backend)

    with tempfile.TemporaryDirectory(
        prefix=scratch_prefix(index), dir=unpacked.root, ignore_cleanup_errors=True
    ) as scratch:
        folder = RunFolder(Path(scratch))
        error, warnings = attempt(train, isolated)
        files = files_of(folder, unpacked.root)
    root = str(unpacked.root)  # without it, a path is the coordinator's own again
    return files, Ending(error and error.replace(root, ""), [w.replace(root, "") for w in warnings])


def scratch_prefix(index: int) -> str:
    """Return how the name of a run's folder on a worker begins."""
    return f".run-{index}-"


def files_of(folder: RunFolder, root: Path | None = None) -> Files:
    """Return a run's files but its settings, with the worker's `root` taken out of their paths."""
    if not folder.checkpoint.exists():
        return {}
    paths = set(visible_files(folder.path)) - {folder.config, folder.table}
    files = {path.relative_to(folder.path).as_posix(): path.read_bytes() for path in paths}
    if not root:
        return files
    with_paths = {folder.evaluation.name, folder.best_evaluation.name, folder.clients.name}
    for name in files.keys() & with_paths:
        files[name] = files[name].replace(str(root).encode(), b"")
    return files


class Homes:
    """The local folders of the runs that are under way, by their index."""

    def __init__(self, runs: Mapping[int, tuple[Config, Path]]) -> None:
        self._runs = dict(runs)
        self._rounds = {index: _rounds_done(RunFolder(path)) for index, (_, path) in runs.items()}
        self._writing = threading.Lock()

    def finish(self, index: int, files: Files) -> None:
        with self._writing:
            config, path = self._runs.pop(index)
            if files:
                _write_back(files, config, RunFolder(path))

    @contextmanager
    def following(self, cluster: Cluster) -> Iterator[None]:
        """Copy their progress home every few seconds, and once more however the block ends."""
        stop = threading.Event()

        def follow() -> None:
            pause = float(SECONDS_BETWEEN_FETCHES)
            is_last = False
            while not is_last:
                is_last = stop.wait(pause)
                started = monotonic()
                with suppress(
                    Exception
                ):  # the runs' own endings meet a lost cluster or a full disk
                    self._fetch(cluster)
                pause = max(SECONDS_BETWEEN_FETCHES, (monotonic() - started) / FETCHING_SHARE)

        (thread := threading.Thread(target=follow, daemon=True)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join(SECONDS_FOR_THE_LAST_FETCH)
            with self._writing:
                self._runs.clear()

    def _fetch(self, cluster: Cluster) -> None:
        known = {index: self._rounds[index] for index in list(self._runs)}
        if not known:
            return
        for found in cluster.ask_workers(_newer_than, known):
            for index, rounds, files in found:
                with self._writing:
                    if index in self._runs and rounds > self._rounds[index]:
                        config, path = self._runs[index]
                        _write_back(files, config, RunFolder(path))
                        self._rounds[index] = rounds


def _rounds_done(folder: RunFolder) -> int:
    with suppress(BadInput):
        return load_checkpoint(folder.checkpoint).round
    return 0


def _newer_than(root: Path, known: dict[int, int]) -> list[tuple[int, int, Files]]:
    """Return each run on this worker that has done more rounds than are `known`."""
    found = []
    for path in root.glob(".run-*"):
        index = int(path.name.split("-")[1])
        with suppress(OSError):  # it has just ended
            if index in known and (copy := _still_copy(RunFolder(path), root, known[index])):
                found.append((index, *copy))
    return found


def _still_copy(folder: RunFolder, root: Path, known: int) -> tuple[int, Files] | None:
    """Copy a run between two checkpoints, which is a state that it can resume from exactly."""
    for _ in range(TRIES_AT_A_COPY):
        if (rounds := _rounds_done(folder)) <= known:
            return None
        files = files_of(folder, root)
        if files and _rounds_done(folder) == rounds:
            return rounds, files
    return None


def _write_back(files: Files, config: Config, folder: RunFolder) -> None:
    """Write a run's files in its own order: metrics, then the checkpoint, then the best policy."""
    bests = folder.best_policy, folder.best_checkpoint, folder.best_evaluation
    late = [path.name for path in (folder.checkpoint, *bests)]
    with locked(folder.path):
        folder.write_config(config)
        for stale in (folder.path / CURVES_FOLDER).glob("events.out.tfevents.*.fedrac"):
            stale.unlink()
        if config.privacy.name:
            state.make_secret_folder(folder.path)
            state.forget_sums(folder.path, math.inf)  # they may be of a lost worker's attempt
        for name in sorted(files, key=lambda name: late.index(name) if name in late else -1):
            (folder.path / name).parent.mkdir(exist_ok=True)
            is_public = folder.path / name in set(folder.networks) - set(folder.client_files)
            write_atomic(folder.path / name, files[name], folder.is_private and not is_public)
        for file in folder.networks:
            if file.name not in files:
                file.unlink(missing_ok=True)
