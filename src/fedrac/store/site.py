"""The folder that a site keeps. It is a run of one client, so other commands can open it."""

import fcntl
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel

from fedrac.config import Config
from fedrac.config.sources import to_table, to_toml
from fedrac.config.tags import with_values
from fedrac.core.documents import checked, read_json, write_json
from fedrac.core.errors import BadInput
from fedrac.core.files import write_whole
from fedrac.federation.server.records import Record
from fedrac.store import metrics
from fedrac.store.folder import RunFolder

FORMAT_VERSION = 1
MEMBERSHIP_FILE = "site.json"
COMMAND_LOCK, WORKER_LOCK = ".command.lock", ".worker.lock"
SUPERSEDED_FILE = "superseded.jsonl"


class Membership(BaseModel):
    """Which site of which run a folder belongs to."""

    coordinator: str  # the hash of its certificate
    site: int
    spaces: str  # as the site described them on joining


def read_membership(path: Path) -> Membership | None:
    file = path / MEMBERSHIP_FILE
    return checked(file, read_json(file, FORMAT_VERSION), Membership) if file.is_file() else None


def site_folder(given: Path | None, out: Path, coordinator: str, site: int) -> Path:
    """The `given` one, or else the first beside `out` that is this site's or is free."""

    def suits(path: Path) -> bool:
        if found := read_membership(path):
            return (found.coordinator, found.site) == (coordinator, site)
        return not path.is_file() and not RunFolder(path).holds_a_run()

    if given and not suits(given):
        raise BadInput(
            f"{given} holds something else than this site's run. Choose another --folder."
        )
    name = f"site-{site}" if out.stem == "policy" else f"{out.stem}-site-{site}"
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return given or next(filter(suits, map(out.with_name, names)))


def write_site(path: Path, config: Config, membership: Membership) -> None:
    """Its settings are the run's, with this site as the one client."""
    folder = RunFolder(path)
    alone = with_values(config, {"population.clients": 1, "federation.clients_per_round": None})
    write_json(path / MEMBERSHIP_FILE, membership.model_dump(), FORMAT_VERSION)
    folder.write_clients(alone, [{}])
    table = to_table(with_values(alone, {"site.folder": "."}))  # so that it can be moved
    write_whole(folder.config, to_toml(table | {"derived": {}}))


@contextmanager
def holding(path: Path) -> Iterator[None]:
    """Be the one command that may open this site's environment."""
    lock = FileLock(path / COMMAND_LOCK, blocking=False)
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
            if {file.name for file in path.iterdir()} <= {COMMAND_LOCK, WORKER_LOCK}:
                for file in list(path.iterdir()):
                    file.unlink()
            path.rmdir()


def outwait_last_worker(path: Path) -> None:
    """That of a killed command may still be closing its environment. The next waits for this."""
    fcntl.flock(os.open(path / WORKER_LOCK, os.O_CREAT | os.O_RDWR, 0o644), fcntl.LOCK_EX)


def is_held(path: Path) -> bool:
    with suppress(BadInput), holding(path):
        return False
    return True


class SiteMetrics:
    """A line for each round in which this site trained or was evaluated."""

    def __init__(self, path: Path) -> None:
        self._folder, self._file = path, path / metrics.METRICS_FILE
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
        """The coordinator has gone back to a checkpoint, but the machine did take these steps."""
        records = list(metrics.read_metrics(self._folder))
        with (self._folder / SUPERSEDED_FILE).open("ab") as file:
            file.writelines(_line(record) for record in records if record["round"] >= number)
        self._rewrite([record for record in records if record["round"] < number])

    def _rewrite(self, records: list[Record]) -> None:
        lines = list(map(_line, records))
        write_whole(self._file, b"".join(lines))
        self._last, self._start = (
            records[-1] if records else {"round": 0},
            sum(map(len, lines[:-1])),
        )


def as_a_runs(records: Iterable[Record]) -> Iterator[Record]:
    """A site's lines, with its steps and its failures where a coordinator's have them."""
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
