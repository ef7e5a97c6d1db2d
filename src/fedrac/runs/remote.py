"""Send whole runs to a cluster's workers, and bring their folders back."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fedrac.backends import OpenBackend
from fedrac.backends.dask.bundle import Bundle, Unpacked, visible_files, write_files
from fedrac.backends.dask.cluster import open_cluster
from fedrac.backends.pool import Crash
from fedrac.backends.registrations import with_users_ids
from fedrac.config import Config
from fedrac.config.tags import Tag, tagged_values, with_values
from fedrac.core.errors import BadInput
from fedrac.core.files import write_whole
from fedrac.population.maps import has_folder_of_maps, map_files
from fedrac.population.params import Params
from fedrac.runs.resolve import resolve
from fedrac.runs.train import carry_on
from fedrac.runs.whole import Ending, attempt, lost_in, with_isolation_if_lost
from fedrac.store.folder import TABLE_COPY, RunFolder, locked
from fedrac.store.metrics import CURVES_FOLDER

Files = dict[str, bytes]  # a run's folder, less its settings
Job = tuple[tuple[Config, Files], bool]  # a run, and whether to isolate its clients


def run_remotely(
    scheduler: Any, jobs: Sequence[tuple[Config, Path]]
) -> Iterator[tuple[int, Ending]]:
    """Run or resume each job, write its folder, and yield (its index, its ending) as it ends.

    `scheduler` is an address or a Dask client. A run whose worker is lost starts again from what
    its local folder holds.
    """
    bundle = Bundle()
    sent: list[tuple[int, Config]] = []
    payloads: list[tuple[Config, Files]] = []
    for index, (config, path) in enumerate(jobs):
        try:
            config, clients = resolve(config)
            payloads.append((_packed(config, clients, bundle), _files_of(RunFolder(path))))
            sent.append((index, config))
        except BadInput as refusal:
            yield index, Ending(str(refusal))
    build = with_users_ids(_runner, (config for _, config in sent))
    with open_cluster(scheduler, bundle, build) as cluster:
        for job, home, result in with_isolation_if_lost(cluster.run, payloads):
            index, config = sent[job]
            files, (error, warnings) = (
                ({}, lost_in(result)) if isinstance(result, Crash) else result
            )
            if files:
                _write_back(files, config, RunFolder(jobs[index][1]))
            yield index, Ending(error and f"On the Dask worker at {home.worker}: {error}", warnings)


def _packed(config: Config, clients: Sequence[Params], bundle: Bundle) -> Config:
    """Add all that the run reads to `bundle`. The settings that come back name all of it."""
    population = config.population
    bundle.add_environment(config, clients)
    if population.table:
        bundle.add_file(population.table)
    if config.start_from and (checkpoint := RunFolder(Path(config.start_from)).checkpoint).exists():
        bundle.add_from_folder(config.start_from, [checkpoint])
    if has_folder_of_maps(population):
        maps = population.maps or str(Path(map_files(config, clients)[0]).parent)  # the cache's
        bundle.add_from_folder(maps, [])
        return with_values(config, {"population.maps": maps})
    return config


def _runner(unpacked: Unpacked) -> Callable[[Job], tuple[Files, Ending]]:
    return partial(_run, unpacked)


def _run(unpacked: Unpacked, job: Job) -> tuple[Files, Ending]:
    (sent, earlier), isolated = job
    config = unpacked.config(sent)

    def train(backend: OpenBackend) -> None:
        write_files(folder.path, earlier)
        folder.write_config(config)
        carry_on(folder.path, tagged_values(config, Tag.CODE), backend)

    with tempfile.TemporaryDirectory(dir=unpacked.root, ignore_cleanup_errors=True) as scratch:
        folder = RunFolder(Path(scratch))
        error, warnings = attempt(train, isolated)
        files = _files_of(folder)
    root = str(unpacked.root)  # without it, a path is the coordinator's own again
    for name in files.keys() & {
        folder.evaluation.name,
        folder.best_evaluation.name,
        folder.clients.name,
    }:
        files[name] = files[name].replace(root.encode(), b"")
    return files, Ending(error and error.replace(root, ""), [w.replace(root, "") for w in warnings])


def _files_of(folder: RunFolder) -> Files:
    if not folder.checkpoint.exists():
        return {}
    paths = set(visible_files(folder.path)) - {folder.config, folder.path / TABLE_COPY}
    return {path.relative_to(folder.path).as_posix(): path.read_bytes() for path in paths}


def _write_back(files: Files, config: Config, folder: RunFolder) -> None:
    """The checkpoint comes last, so that it is never ahead of the other files."""
    with locked(folder.path):
        folder.write_config(config)
        for stale in (folder.path / CURVES_FOLDER).glob("events.out.tfevents.*.fedrac"):
            stale.unlink()
        for name in sorted(files, key=lambda name: name == folder.checkpoint.name):
            (folder.path / name).parent.mkdir(exist_ok=True)
            write_whole(folder.path / name, files[name])
