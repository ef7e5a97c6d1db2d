"""What a served run remembers: its identity, where it listens, its certificate and its sites."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import BaseModel, Field

from fedrac.config.population import Population, checked_names
from fedrac.config.sources import read_settings
from fedrac.core.documents import checked, read_json, write_json
from fedrac.core.errors import BadInput, nearest
from fedrac.sites.invitation import (
    Invitation,
    read_invitation,
    write_invitation,
    write_private,
)
from fedrac.store.folder import RunFolder

FORMAT_VERSION = 2  # version 1 had no names and no newcomers
MAX_SITES = 10_000
PRIVATE_FOLDER = "sites"
INVITES_FOLDER = "invites"

IDENTITY_FORMAT_VERSION = 1


@dataclass
class Roster:
    """The content of roster.json."""

    host: str
    port: int
    url: str
    certificate: str  # as the invitations have it
    certificate_file: str  # relative to the run's folder, unless it is the user's own
    key_file: str
    hashes: list[str | None] = field(default_factory=list)  # for each site; None once revoked
    names: list[str] = field(default_factory=list)  # of the first sites; "" for one without
    has_grown: bool = False  # by `invite --new`

    def name(self, client: int) -> str:
        return self.names[client] if client < len(self.names) else ""

    def label(self, client: int) -> str:
        return f"{client} ({name})" if (name := self.name(client)) else str(client)

    def find(self, site: int | str) -> int:
        """Return a site's number, given that number or its name."""
        if (text := str(site).strip()) and text in self.names:
            return self.names.index(text)
        if text.isdecimal() and len(text) < 10 and int(text) < len(self.hashes):
            return int(text)
        hint = nearest(text, filter(None, self.names)).partition("Choose")[0]
        numbers = f"They are numbered 0 to {len(self.hashes) - 1}."
        raise BadInput(f"There is no site {text:.80}. {hint or numbers}")

    def rename(self, client: int, name: str) -> None:
        names = self.names + [""] * (client + 1 - len(self.names))
        names[client] = name.strip()
        try:
            self.names = checked_names(names)
        except ValueError as error:
            raise BadInput(f"--name: {error}") from None

    def settings(self, population: Population) -> dict[str, Any]:
        """Return the population's settings that agree with this roster."""
        return {
            "population.clients": len(self.hashes),
            "population.added": len(self.hashes) - population.founders,
            "population.names": self.names,
            "population.revoked": [c for c, hashed in enumerate(self.hashes) if not hashed],
        }


def roster_file(folder: Path) -> Path:
    return folder / PRIVATE_FOLDER / "roster.json"


def is_served(folder: Path) -> bool:
    """Return whether the run in `folder` has sites. A local run may follow a `serve` there."""
    if not roster_file(folder).is_file():
        return False
    with suppress(BadInput, KeyError, TypeError):
        return not read_settings(folder / "config.toml")["population"]["env"]
    return True


def require_served(folder: Path) -> None:
    if not is_served(folder):
        raise BadInput(f"{folder} holds no served run. Start one with: fedrac serve")


def read_roster(folder: Path) -> Roster:
    path = roster_file(folder)
    return checked(path, read_json(path, FORMAT_VERSION), Roster)


def write_roster(folder: Path, roster: Roster) -> None:
    fields = {"format_version": FORMAT_VERSION} | asdict(roster)
    write_private(roster_file(folder), json.dumps(fields, indent=2))


def roster_lock(folder: Path) -> FileLock:
    """Return the roster's own lock. `invite` and `revoke` work while the folder is locked."""
    (folder / PRIVATE_FOLDER).mkdir(mode=0o700, exist_ok=True)
    return FileLock(folder / PRIVATE_FOLDER / ".lock")


def issue_invitations(folder: Path, roster: Roster, clients: Sequence[int]) -> None:
    """Give each of `clients` a new token, and write its invitation."""
    for client in clients:
        token = secrets.token_urlsafe(32)
        invitation = Invitation(url=roster.url, token=token, certificate=roster.certificate)
        write_invitation(invitation, client, invitation_file(folder, client))
        roster.hashes[client : client + 1] = [_hashed(token)]


def check_invitations(folder: Path, roster: Roster, clients: Iterable[int]) -> None:
    """Refuse to invite `clients` if that would overwrite anything but this run's invitations."""
    invites = folder / INVITES_FOLDER
    if os.path.lexists(invites) and not invites.is_dir():
        raise in_the_way(invites)
    for client in clients:
        file = invitation_file(folder, client)
        if os.path.lexists(file) and not _own_invitation(folder, roster, client):
            raise in_the_way(file)


def in_the_way(path: Path) -> BadInput:
    """Return the error for a user's file that has a name which the run needs."""
    return BadInput(
        f"{path} is not this run's, and the run needs that name. Move it, or use another folder."
    )


def update_invitations(folder: Path, old: Roster, new: Roster) -> list[int]:
    """Put a new address or certificate into the invitations, and return the sites that have none.

    Tokens stay as they are, and so does an address that the user has edited.
    """
    lacking = []
    for client in (client for client, hashed in enumerate(new.hashes) if hashed):
        invitation = _own_invitation(folder, old, client)
        if not invitation or _hashed(invitation.token) != new.hashes[client]:
            lacking.append(client)
            continue
        url = new.url if invitation.url == old.url else invitation.url
        updated = Invitation(url=url, token=invitation.token, certificate=new.certificate)
        write_invitation(updated, client, invitation_file(folder, client))
    return lacking


def _own_invitation(folder: Path, roster: Roster, client: int) -> Invitation | None:
    """Return the invitation in a site's file, if this coordinator issued it."""
    file = invitation_file(folder, client)
    try:
        invitation = read_invitation(file) if file.is_file() else None
    except BadInput:
        return None
    if invitation and invitation.certificate == roster.certificate:
        return invitation
    return invitation if invitation and _hashed(invitation.token) in roster.hashes else None


def invitation_file(folder: Path, client: int) -> Path:
    return folder / INVITES_FOLDER / f"{client}.toml"


def invite(folder: Path, site: int | str | None, name: str | None = None) -> Path:
    """Replace a site's token, or with no `site` add one, and return the invitation's path."""
    with _editing(folder) as roster:
        client = len(roster.hashes) if site is None else roster.find(site)
        if client >= MAX_SITES:
            raise BadInput(f"The limit is {MAX_SITES:,} sites.")
        if name is not None:
            roster.rename(client, name)
        roster.has_grown |= site is None
        check_invitations(folder, roster, [client])
        issue_invitations(folder, roster, [client])
    return invitation_file(folder, client)


def revoke(folder: Path, site: int | str) -> str:
    """Shut a site out, and return its number and name."""
    with _editing(folder) as roster:
        client = roster.find(site)
        invitation = _own_invitation(folder, roster, client)
        roster.hashes[client] = None
    if invitation:
        invitation_file(folder, client).unlink(missing_ok=True)
    return roster.label(client)


class Members:
    """The roster as it is on disk at this moment, so that a change to it needs no restart."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stamp = (0, 0, 0)

    def roster(self) -> Roster:
        status = roster_file(self._folder).stat()
        if (stamp := (status.st_ino, status.st_mtime_ns, status.st_size)) != self._stamp:
            self._roster = read_roster(self._folder)
            self._stamp = stamp
            self._clients = {hashed: c for c, hashed in enumerate(self._roster.hashes) if hashed}
            self._invited = frozenset(self._clients.values())
        return self._roster

    def client_with(self, token: str) -> int | None:
        # Hashes are compared, so the time that a look-up takes tells nothing about a token.
        self.roster()
        return self._clients.get(_hashed(token))

    def invited(self) -> frozenset[int]:
        self.roster()
        return self._invited


@contextmanager
def _editing(folder: Path) -> Iterator[Roster]:
    require_served(folder)
    with roster_lock(folder):
        yield (roster := read_roster(folder))
        write_roster(folder, roster)


def _hashed(token: str) -> str:
    """Hash a token. It is 256 random bits, so it needs no salt and no slow hash."""
    return hashlib.sha256(token.encode()).hexdigest()


class _Identity(BaseModel):
    run: str = Field(pattern="^[0-9a-f]{64}$")
    has_begun: bool


def identity_file(folder: Path) -> Path:
    return folder / PRIVATE_FOLDER / "identity.json"


def open_identity(folder: Path, earlier: str | None = None) -> str:
    """Return the identity of the run in `folder`, and make one for a new run.

    A run that starts afresh where another was trained gets a new one, even if it inherits the
    invitations. Its sites then keep the other run's folders.

    Args:
        folder: The run's.
        earlier: The name by which its sites know it, if it began before identities were stored.
    """
    has_begun = RunFolder(folder).checkpoint.exists()
    stored = _read(folder)
    if stored and (has_begun or not stored.has_begun):
        run = stored.run
    elif has_begun and earlier:
        run = earlier
    else:
        run = secrets.token_hex(32)
    _write(folder, _Identity(run=run, has_begun=has_begun))
    return run


def note_begun(folder: Path, run: str) -> None:
    """Record that the run has networks, so that no later run in `folder` takes its identity."""
    _write(folder, _Identity(run=run, has_begun=True))


def _read(folder: Path) -> _Identity | None:
    file = identity_file(folder)
    return (
        checked(file, read_json(file, IDENTITY_FORMAT_VERSION), _Identity)
        if file.exists()
        else None
    )


def _write(folder: Path, identity: _Identity) -> None:
    file = identity_file(folder)
    file.parent.mkdir(mode=0o700, exist_ok=True)
    write_json(file, identity.model_dump(), IDENTITY_FORMAT_VERSION, private=True)
