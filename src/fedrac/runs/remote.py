"""Send whole runs to a cluster's workers, and bring their folders back."""

import tempfile
from collections.abc import Callable, Generator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fedrac.backends import OpenBackend
from fedrac.backends.dask.bundle import Bundle, Unpacked, write_files
from fedrac.backends.dask.cluster import open_cluster
from fedrac.backends.pool import Crash
from fedrac.backends.registrations import with_users_ids
from fedrac.config import Config
from fedrac.config.tags import Tag, tagged_values, with_values
from fedrac.core.errors import BadInput
from fedrac.population.clients import Params
from fedrac.population.maps import has_folder_of_maps, map_files
from fedrac.runs.resolve import resolve
from fedrac.runs.run_job import Ending, attempt, lost_in, with_isolation_if_lost
from fedrac.runs.sync_runs import Files, Homes, files_of, scratch_prefix
from fedrac.runs.train import carry_on
from fedrac.store.best import starting_checkpoint
from fedrac.store.folder import RunFolder

Job = tuple[tuple[int, Config, Files], bool]  # a run, and whether to isolate its clients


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
