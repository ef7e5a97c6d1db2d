"""A run's identity: a random name by which a site tells this run from any other."""

import secrets
from pathlib import Path

from pydantic import BaseModel, Field

from fedrac.core.documents import checked, read_json, write_json
from fedrac.sites.roster import PRIVATE_FOLDER
from fedrac.store.folder import RunFolder

FORMAT_VERSION = 1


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
    return checked(file, read_json(file, FORMAT_VERSION), _Identity) if file.exists() else None


def _write(folder: Path, identity: _Identity) -> None:
    file = identity_file(folder)
    file.parent.mkdir(mode=0o700, exist_ok=True)
    write_json(file, identity.model_dump(), FORMAT_VERSION, private=True)
