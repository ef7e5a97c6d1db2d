"""Bring the folders of runs back from a cluster's workers: as they go, and when they end."""

import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic

from fedrac.backends.dask.bundle import visible_files
from fedrac.backends.dask.cluster import Cluster
from fedrac.config import Config
from fedrac.core.errors import BadInput
from fedrac.core.files import write_atomic
from fedrac.privacy import secret_folder
from fedrac.store.checkpoint import load_checkpoint
from fedrac.store.folder import RunFolder, locked
from fedrac.store.metrics import CURVES_FOLDER

SECONDS_BETWEEN_FETCHES = 5
FETCHING_SHARE = 0.1  # of the time at most, so large folders are fetched less often
SECONDS_FOR_THE_LAST_FETCH = 15
TRIES_AT_A_COPY = 3

Files = dict[str, bytes]  # a run's folder, less its settings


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
            secret_folder.make_secret_folder(folder.path)
            secret_folder.forget_sums(
                folder.path, math.inf
            )  # they may be of a lost worker's attempt
        for name in sorted(files, key=lambda name: late.index(name) if name in late else -1):
            (folder.path / name).parent.mkdir(exist_ok=True)
            is_public = folder.path / name in set(folder.networks) - set(folder.client_files)
            write_atomic(folder.path / name, files[name], folder.is_private and not is_public)
        for file in folder.networks:
            if file.name not in files:
                file.unlink(missing_ok=True)
