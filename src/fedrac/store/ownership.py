"""Tell the files that fedrac wrote from a user's own, so that a run never overwrites those.

A file is known by its content. A list of names would not survive a copy of the folder, and runs of
earlier releases have none.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from fedrac.config import Config
from fedrac.config.derived import is_stored_settings
from fedrac.config.sources import read_settings
from fedrac.core.arrays import stored_version
from fedrac.core.errors import BadInput
from fedrac.core.files import numbered
from fedrac.store.best import read_best_evaluation
from fedrac.store.folder import LOCK_FILE, RunFolder
from fedrac.store.metrics import CURVES_FOLDER, read_metrics
from fedrac.store.provenance import read_stages
from fedrac.store.references import read_stored_references
from fedrac.store.steps import read_steps
from fedrac.store.warnings import read_warnings


def refuse_foreign_files(folder: RunFolder) -> None:
    """Refuse a folder in which a new run would overwrite a file that fedrac did not write."""
    if files := list(foreign_files(folder)):
        raise _in_the_way(files[0], "Choose another folder, or move that file away.")


def refuse_foreign_files_on_resume(folder: RunFolder) -> None:
    """Refuse to resume over a file that fedrac did not write.

    A run with a checkpoint reads most of its files before it writes them, and so names any that is
    damaged. Only those which it writes unread are checked here.
    """
    if not folder.checkpoint.exists():
        refuse_foreign_files(folder)
    unread = folder.config, folder.last_policy, folder.shared_policy, folder.warnings, folder.steps
    if files := [file for file in foreign_files(folder) if file in unread]:
        raise _in_the_way(files[0], "Move it away, and resume again.")


def foreign_files(folder: RunFolder) -> Iterator[Path]:
    """Yield each file that has the name of one of a run's, and that fedrac did not write."""
    readers: dict[Path, Callable[[], object]] = {
        folder.config: lambda: is_stored_settings(read_settings(folder.config)),
        folder.clients: folder.read_clients,
        folder.table: lambda: _is_table_copy(folder),
        folder.evaluation: folder.read_evaluation,
        folder.best_evaluation: lambda: read_best_evaluation(folder),
        folder.references: lambda: read_stored_references(folder),
        folder.provenance: lambda: read_stages(folder.path),
        folder.warnings: lambda: read_warnings(folder),
        folder.steps: lambda: read_steps(folder) is not None,
        folder.metrics: lambda: _is_metrics_log(folder),
        folder.path / CURVES_FOLDER: (folder.path / CURVES_FOLDER).is_dir,
    }
    for file, read in readers.items():
        if os.path.lexists(file) and not _succeeds(read):
            yield file
    for file in (*folder.networks, folder.start):
        if os.path.lexists(file) and not stored_version(file):
            yield file


def discard_unbegun(folder: RunFolder, config: Config) -> None:
    """Delete the settings of a run that never began, so that a mended command can start anew."""
    if not folder.is_own_table(config):
        folder.table.unlink(missing_ok=True)
    for file in (folder.config, folder.clients, folder.warnings, folder.start):
        file.unlink(missing_ok=True)


def remove_if_empty(path: Path) -> None:
    """Remove a folder that holds nothing but its lock."""
    with suppress(OSError):
        if {file.name for file in path.iterdir()} <= {LOCK_FILE}:
            (path / LOCK_FILE).unlink(missing_ok=True)
            path.rmdir()


def unused_folder(name: str) -> Path:
    """Return the first of runs/NAME, runs/NAME-2 and so on in which a new run can start."""
    folders = (RunFolder(Path("runs", each)) for each in numbered(name))
    return next(folder.path for folder in folders if _is_unused(folder))


def _is_unused(folder: RunFolder) -> bool:
    return not (folder.path.is_file() or folder.holds_a_run() or any(foreign_files(folder)))


def _in_the_way(file: Path, cure: str) -> BadInput:
    return BadInput(f"fedrac did not write {file}, and a run there would overwrite it. {cure}")


def _succeeds(read: Callable[[], object]) -> bool:
    try:
        return bool(read())
    except (BadInput, OSError):
        return False


def _is_table_copy(folder: RunFolder) -> bool:
    if not folder.clients.exists():
        return folder.is_own_table(folder.read_config())
    digest = hashlib.sha256(folder.table.read_bytes()).hexdigest()
    return digest == folder.read_clients().origin.table_sha256


def _is_metrics_log(folder: RunFolder) -> bool:
    return not folder.metrics.stat().st_size or any(read_metrics(folder.path))
