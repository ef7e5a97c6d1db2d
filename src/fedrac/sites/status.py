"""Who is connected, as a running coordinator writes it down and `fedrac status` reads it."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel

from fedrac.core.documents import checked, read_json
from fedrac.core.errors import BadInput
from fedrac.core.files import write_atomic
from fedrac.sites.groups import group_status
from fedrac.sites.roster import PRIVATE_FOLDER, read_roster, require_served
from fedrac.sites.session import Session

FORMAT_VERSION = 1


class _Site(BaseModel):
    state: Literal["connected", "late", "away", "finished"]
    last_heard: float  # like all times here, in seconds since 1970
    task: str | None = None
    task_since: float | None = None


class _Status(BaseModel):
    round: int | None = None
    rounds: int | None = None
    sites: dict[int, _Site] = {}


def serving_lock(folder: Path) -> FileLock:
    """Held for as long as a coordinator listens. The system frees it however that ends."""
    return FileLock(folder / PRIVATE_FOLDER / ".serving")


class StatusFile:
    """The file in which a coordinator tells `fedrac status` of its sites."""

    def __init__(self, folder: Path, rounds: int, rounds_done: int, is_over: bool) -> None:
        self._path = _file(folder)
        self._rounds = rounds
        self._written = ""
        self._earlier = _Status()
        self._first = rounds_done
        with suppress(BadInput):  # it is only a note
            self._earlier = _read(folder)
        same_policy = is_over and self._earlier.round == rounds_done
        earlier = self._earlier.sites.items() if same_policy else ()
        self.finished = {client for client, site in earlier if site.state == "finished"}

    def text(self, sites: dict[int, Session], rounds_done: int | None) -> str:
        """Return the file's content. A site not yet heard keeps the last coordinator's time."""
        known = {
            client: site
            if client in self.finished
            else _Site(state="away", last_heard=site.last_heard)
            for client, site in self._earlier.sites.items()
        }
        known |= {client: _entry(site, site.heard) for client, site in sites.items() if site.heard}
        done = self._first if rounds_done is None else rounds_done
        status = _Status(round=done, rounds=self._rounds, sites=known)
        return json.dumps(status.model_dump() | {"format_version": FORMAT_VERSION})

    def write(self, text: str) -> None:
        if text != self._written:
            with suppress(OSError):  # a full disk is the checkpoint's to report
                write_atomic(self._path, text)
                self._written = text


def read_status(folder: Path) -> dict[str, Any]:
    """Return a served run's status, as `fedrac status --json` prints it."""
    require_served(folder)
    roster = read_roster(folder)
    status = _read(folder)
    running = _is_serving(folder)
    sites = []
    for client, hashed in enumerate(roster.hashes):
        entry = dict.fromkeys(_Site.model_fields) | {"state": "invited"}
        if site := status.sites.get(client):
            stale = not running and site.state != "finished"
            entry = (
                _Site(state="away", last_heard=site.last_heard) if stale else site
            ).model_dump()
        entry |= {} if hashed else {"state": "revoked", "task": None, "task_since": None}
        sites.append({"id": client, "name": roster.name(client) or None} | entry)
    away = [client for client, site in enumerate(sites) if site["state"] in ("invited", "away")]
    for client, entry in group_status(folder, away if running else None).items():
        sites[client] |= entry
    run = {"running": running, "url": roster.url, "round": status.round, "rounds": status.rounds}
    return run | {"time": time.time(), "sites": sites}


def _entry(site: Session, heard: float) -> _Site:
    if site.has_policy:
        return _Site(state="finished", last_heard=heard)
    if site.cut or time.monotonic() >= site.expires:
        return _Site(state="away", last_heard=heard)
    entry = _Site(state="late" if site.late else "connected", last_heard=heard)
    if site.jobs:
        entry.task = site.jobs[0].task.kind
        entry.task_since = site.jobs[0].asked
    return entry


def _is_serving(folder: Path) -> bool:
    with suppress(Timeout), serving_lock(folder).acquire(timeout=0):
        return False
    return True


def _read(folder: Path) -> _Status:
    path = _file(folder)
    return checked(path, read_json(path, FORMAT_VERSION), _Status) if path.is_file() else _Status()


def _file(folder: Path) -> Path:
    return folder / PRIVATE_FOLDER / "status.json"
