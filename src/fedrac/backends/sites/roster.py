"""What a served run remembers: where it listens, its certificate, and its tokens' hashes."""

import hashlib
import json
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock

from fedrac.backends.sites.invitation import Invitation, write_invitation, write_private
from fedrac.core.documents import checked, read_json
from fedrac.core.errors import BadInput

FORMAT_VERSION = 1
PRIVATE_FOLDER = "sites"
INVITES_FOLDER = "invites"


@dataclass
class Roster:
    host: str
    port: int
    url: str
    certificate: str  # as the invitations have it
    certificate_file: str  # relative to the run's folder, unless it is the user's own
    key_file: str
    hashes: list[str | None] = field(default_factory=list)  # for each site; None once revoked


def roster_file(folder: Path) -> Path:
    return folder / PRIVATE_FOLDER / "roster.json"


def is_served(folder: Path) -> bool:
    return roster_file(folder).is_file()


def read_roster(folder: Path) -> Roster:
    path = roster_file(folder)
    return checked(path, read_json(path, FORMAT_VERSION), Roster)


def write_roster(folder: Path, roster: Roster) -> None:
    fields = {"format_version": FORMAT_VERSION} | asdict(roster)
    write_private(roster_file(folder), json.dumps(fields, indent=2))


def roster_lock(folder: Path) -> FileLock:
    """Its own lock, as `revoke` and `invite` work while the coordinator holds the folder's."""
    (folder / PRIVATE_FOLDER).mkdir(mode=0o700, exist_ok=True)
    return FileLock(folder / PRIVATE_FOLDER / ".lock")


def issue_invitations(folder: Path, roster: Roster, clients: Iterable[int]) -> None:
    for client in clients:
        token = secrets.token_urlsafe(32)
        invitation = Invitation(url=roster.url, token=token, certificate=roster.certificate)
        write_invitation(invitation, client, invitation_file(folder, client))
        roster.hashes[client : client + 1] = [_hashed(token)]


def invitation_file(folder: Path, client: int) -> Path:
    return folder / INVITES_FOLDER / f"{client}.toml"


def invite(folder: Path, client: int) -> Path:
    """A new token, which takes the place of the old one."""
    with _editing(folder, client) as roster:
        issue_invitations(folder, roster, [client])
    return invitation_file(folder, client)


def revoke(folder: Path, client: int) -> None:
    with _editing(folder, client) as roster:
        roster.hashes[client] = None
    invitation_file(folder, client).unlink(missing_ok=True)


class Tokens:
    """The roster as it is on disk at this moment, so that a revocation needs no restart."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._stamp = folder, (0, 0)
        self._clients: dict[str, int] = {}

    def client_with(self, token: str) -> int | None:
        # Hashes are compared, so the time that a look-up takes tells nothing about a token.
        return self._current().get(_hashed(token))

    def invited(self) -> set[int]:
        return set(self._current().values())

    def _current(self) -> dict[str, int]:
        status = roster_file(self._folder).stat()
        if (stamp := (status.st_ino, status.st_mtime_ns)) != self._stamp:
            hashes = read_roster(self._folder).hashes
            self._clients = {hashed: client for client, hashed in enumerate(hashes) if hashed}
            self._stamp = stamp
        return self._clients


@contextmanager
def _editing(folder: Path, client: int) -> Iterator[Roster]:
    if not is_served(folder):
        raise BadInput(f"{folder} holds no served run. Start one with: fedrac serve")
    with roster_lock(folder):
        roster = read_roster(folder)
        if not 0 <= client < len(roster.hashes):
            last = len(roster.hashes) - 1
            raise BadInput(f"There is no site {client}. They are numbered 0 to {last}.")
        yield roster
        write_roster(folder, roster)


def _hashed(token: str) -> str:
    """A token is 256 random bits, so it needs no salt and no slow hash."""
    return hashlib.sha256(token.encode()).hexdigest()
