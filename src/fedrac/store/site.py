"""The folder that a site keeps. It is a run of one client, so other commands can open it."""

import fcntl
import filecmp
import fnmatch
import json
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel

from fedrac.config import Config
from fedrac.config.base import with_values
from fedrac.config.sources import to_table, to_toml
from fedrac.core.documents import checked, read_json, write_json
from fedrac.core.errors import BadInput
from fedrac.core.files import OWNER_ONLY, numbered, write_atomic
from fedrac.federation.server.records import Record
from fedrac.rollouts.watchdog import steps_seen
from fedrac.store import metrics
from fedrac.store.client_states import CLIENT_STATES_FOLDER
from fedrac.store.folder import PERSONALISATION_FILE, RunFolder

FORMAT_VERSION = 1
MEMBERSHIP_FILE = "site.json"
COMMAND_LOCK = ".command.lock"
WORKER_LOCK = ".worker.lock"
SUPERSEDED_FILE = "superseded.jsonl"
LAST_POLICY = "last.safetensors"
PRIVATE_PARTS_FOLDER = "private-parts"
EARLIER_POLICIES = "earlier-policy*.safetensors"
SITE_FILES = (  # all that `join` writes in a site's folder, as patterns
    *(MEMBERSHIP_FILE, "config.toml", "clients.json", metrics.METRICS_FILE, SUPERSEDED_FILE),
    *("policy.safetensors", "best.safetensors", LAST_POLICY, EARLIER_POLICIES),
    *("checkpoint.safetensors", "best-checkpoint.safetensors", "evaluation.json"),
    *("sum-group.json", "sum-pending.safetensors", CLIENT_STATES_FOLDER, PRIVATE_PARTS_FOLDER),
)


SECONDS_BETWEEN_LOOKS = 0.2


class SiteRecord(BaseModel):
    """Which site of which run a folder belongs to."""

    coordinator: str  # the run's identity
    site: int
    spaces: str  # as the site described them on joining


def read_site_record(path: Path) -> SiteRecord | None:
    file = path / MEMBERSHIP_FILE
    return checked(file, read_json(file, FORMAT_VERSION), SiteRecord) if file.is_file() else None


def site_folder(given: Path | None, out: Path, coordinator: str, site: int) -> Path:
    """Return the folder in which a site keeps one run.

    Args:
        given: The user's choice. It may hold other files, but none that a site would write.
        out: The site's policy file. With no `given` folder, the first one beside it is taken
            that is this site's, or else is new or empty.
        coordinator: The run's identity.
        site: The site's number in that run.
    """
    if given:
        if not _belongs_to(given, coordinator, site) and (other := _obstacle_in(given)):
            raise BadInput(
                f"{given} holds something else than this site's run: {other} is in the way. "
                "Choose another --folder."
            )
        return given
    name = f"site-{site}" if out.stem == "policy" else f"{out.stem}-site-{site}"
    with suppress(OSError):  # an earlier number may have become free since
        for path in sorted(out.parent.iterdir()):
            is_numbered = re.fullmatch(rf"{re.escape(name)}(-\d+)?", path.name)
            if is_numbered and _belongs_to(path, coordinator, site):
                return path
    return next(filter(_is_unused, map(out.with_name, numbered(name))))


def _belongs_to(path: Path, coordinator: str, site: int) -> bool:
    try:
        found = read_site_record(path)
    except (BadInput, OSError):  # the user's own site.json, or another user's folder
        return False
    return found is not None and (found.coordinator, found.site) == (coordinator, site)


def _obstacle_in(path: Path) -> Path | None:
    """Return a file that a new site in `path` would overwrite, or be mistaken for."""
    if not path.is_dir():
        return path if os.path.lexists(path) else None
    for file in sorted(path.iterdir()):
        has_a_locks_name = file.name in (COMMAND_LOCK, WORKER_LOCK) and not _is_lock(file)
        if has_a_locks_name or _is_site_file(file) or file.name == PERSONALISATION_FILE:
            return file
    return None


def _is_unused(path: Path) -> bool:
    if not os.path.lexists(path):
        return True
    return path.is_dir() and os.access(path, os.R_OK) and all(map(_is_lock, path.iterdir()))


def _is_lock(file: Path) -> bool:
    return file.name in (COMMAND_LOCK, WORKER_LOCK) and file.is_file() and not file.stat().st_size


def _is_site_file(file: Path) -> bool:
    return any(fnmatch.fnmatchcase(file.name, pattern) for pattern in SITE_FILES)


def write_site(path: Path, config: Config, membership: SiteRecord) -> None:
    """Write the run's settings with this site as the one client, for only its owner to read."""
    site_folder(path, path, membership.coordinator, membership.site)  # it may have been taken
    path.mkdir(parents=True, exist_ok=True)
    _make_private(path)
    folder = RunFolder(path)
    own = {"population.clients": 1, "federation.clients_per_round": None}
    alone = with_values(config, own | {"sites.start_is_open": False})
    write_json(path / MEMBERSHIP_FILE, membership.model_dump(), FORMAT_VERSION, private=True)
    folder.write_clients(alone, [{}])
    folder.clients.chmod(OWNER_ONLY)
    table = to_table(with_values(alone, {"site.folder": "."}))  # so that it can be moved
    write_atomic(folder.config, to_toml(table | {"derived": {}}), private=True)


def keep_copy(policy: Path, folder: Path, unless_in: str) -> None:
    """Copy a policy file that is about to be replaced into a site's `folder`, under a new name.

    Args:
        policy: The file, which need not exist.
        folder: The site's.
        unless_in: A pattern for the folder's files. If one of them is the same, none is added.
    """
    if not policy.is_file():
        return
    if any(filecmp.cmp(policy, file, shallow=False) for file in folder.glob(unless_in)):
        return
    copies = (folder / EARLIER_POLICIES.replace("*", suffix) for suffix in numbered(""))
    unused = next(copy for copy in copies if not os.path.lexists(copy))
    write_atomic(unused, policy.read_bytes(), private=True)


def _make_private(path: Path) -> None:
    """Shut other users out of a site's files, and out of its folder if that has no other use."""
    files = [file for file in path.iterdir() if not file.name.startswith(".")]
    own = [file for file in files if _is_site_file(file) or file.name == "report.html"]
    for file in own:
        file.chmod(OWNER_ONLY)
    if len(own) == len(files) and path.stat().st_uid == os.getuid():
        path.chmod(0o700)


@contextmanager
def holding(path: Path) -> Iterator[None]:
    """Be the one command that may open this site's environment."""
    existed = path.exists()
    lock = FileLock(path / COMMAND_LOCK, blocking=False, mode=OWNER_ONLY)
    try:
        lock.acquire()
    except Timeout:
        raise BadInput(
            f"Another command is using the environment of {path}, and a site holds one at a time. "
            "Stop that one first."
        ) from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):  # leave nothing behind of a site that never joined
            if _is_unused(path):
                for file in list(path.iterdir()):
                    file.unlink()
                if not existed:
                    path.rmdir()


def outwait_last_worker(path: Path) -> None:
    """Wait until the previous command has closed its environment, which it may do after a kill.

    The calling process then holds the worker's lock for as long as it lives.
    """
    fcntl.flock(os.open(path / WORKER_LOCK, os.O_CREAT | os.O_RDWR, OWNER_ONLY), fcntl.LOCK_EX)


def is_held(path: Path) -> bool:
    """Return whether another command is using the environment of this site's folder."""
    with suppress(BadInput), holding(path):
        return False
    return True


class SiteMetrics:
    """A line for each round in which this site trained or was evaluated."""

    def __init__(self, path: Path) -> None:
        self._folder = path
        self._file = path / metrics.METRICS_FILE
        self._last: Record = {"round": 0}
        self._start = 0  # of the last line
        self._rewrite(list(metrics.read_metrics(path)))  # without any half line that a kill left

    def add(self, number: int, entries: Record) -> None:
        trains_again = number == self._last["round"] and "steps" in entries.keys() & self._last
        if number < self._last["round"] or trains_again:
            self._set_aside_from(number)
        is_same = number == self._last["round"]
        self._last = (self._last if is_same else {}) | entries | {"round": number}
        with self._file.open("rb+") as file:
            self._start = file.seek(self._start) if is_same else file.seek(0, 2)
            file.write(_line(self._last))
            file.truncate()

    def _set_aside_from(self, number: int) -> None:
        """Move the lines from round `number` on to superseded.jsonl, as it is run again."""
        records = list(metrics.read_metrics(self._folder))
        superseded = self._folder / SUPERSEDED_FILE
        superseded.touch(OWNER_ONLY)
        with superseded.open("ab") as file:
            file.writelines(_line(record) for record in records if record["round"] >= number)
        self._rewrite([record for record in records if record["round"] < number])

    def _rewrite(self, records: list[Record]) -> None:
        lines = list(map(_line, records))
        write_atomic(self._file, b"".join(lines), private=True)
        self._last = records[-1] if records else {"round": 0}
        self._start = sum(map(len, lines[:-1]))


def as_a_runs(records: Iterable[Record]) -> Iterator[Record]:
    """Yield a site's records, with its steps and its failures where a coordinator's have them."""
    steps = 0
    for record in records:
        steps += record.get("steps", 0)
        failures = {
            name: [{"client": 0, "cause": record[own]}]
            for own, name in (("train_failure", "left_out"), ("evaluate_failure", "eval_left_out"))
            if own in record
        }
        yield record | failures | {"env_steps": steps}


def _line(record: dict[str, Any]) -> bytes:
    return f"{json.dumps(record | {'format_version': metrics.FORMAT_VERSION})}\n".encode()


def show_steps(folder: Path) -> None:
    """Touch the worker's lock in `folder` from now on, whenever this process has stepped."""

    def follow() -> None:
        shown = steps_seen()
        while True:
            time.sleep(SECONDS_BETWEEN_LOOKS)
            if steps_seen() != shown:
                shown = steps_seen()
                with suppress(OSError):  # the folder may have been moved
                    os.utime(folder / WORKER_LOCK)

    folder = folder.absolute()  # an environment may change the working directory
    threading.Thread(target=follow, daemon=True).start()


def last_stepped(folder: Path) -> int | None:
    """Return a time stamp that changes for as long as the site's environment steps."""
    try:
        return (folder / WORKER_LOCK).stat().st_mtime_ns
    except OSError:
        return None
