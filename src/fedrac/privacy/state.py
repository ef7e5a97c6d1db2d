"""A protected run's secret, its groups, and the sums since its last checkpoint.

They are kept in the run's folder `secret`, whose files only their owner can read.

A user may have a folder of that name too, so each file is known by what it holds.
"""

import os
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import safetensors.numpy
from pydantic import BaseModel, Field, NonNegativeInt, field_validator

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.documents import checked, parse_json, read_json, write_json
from fedrac.core.errors import BadInput
from fedrac.core.files import OWNER_ONLY, check_format, damaged, read_bytes, write_atomic
from fedrac.privacy.accounting import Terms, check_budget, terms_for
from fedrac.privacy.groups import FEWEST, Group
from fedrac.store.metrics import read_metrics

FORMAT_VERSION = 1
FOLDER = "secret"
FOLDER_MODE = 0o700
KEY_FILE = "key.json"
GROUPS_FILE = "groups.json"
RELEASED_FILE = "regroup.json"
FIELDS = {KEY_FILE: {"key", "terms"}, GROUPS_FILE: {"sum_groups"}, RELEASED_FILE: {"released"}}
LARGEST_JSON = 1_000_000  # bytes
SUM_NAME = re.compile(r"[0-9]+\.[a-z0-9-]+\.safetensors")
SUM_ARRAYS = (
    {"mean"},
    {"total", "counted", "traffic"},
    {"total", "counted", "traffic", "failures"},
)


@dataclass(frozen=True)
class PrivacyState:
    """A protected run's secret and its terms. This base class stores nothing for a resume."""

    key: bytes = field(default=b"", repr=False)  # draws the clients and the noise
    terms: Terms | None = None

    @classmethod
    def fresh(cls, config: Config) -> Self:
        return cls(secrets.token_bytes(32), terms_for(config)) if config.privacy.epsilon else cls()

    def once(self, number: int, label: str, work_out: Callable[[], Arrays]) -> Arrays:
        """Return the sum `label` of round `number`: the stored one, or else what `work_out` gives.

        A second sum, of slightly other clients, would give those away by subtraction.
        """
        if (arrays := self.stored(number, label)) is None:
            arrays = work_out()
            self.keep(number, label, arrays)
        return arrays

    def stored(self, number: int, label: str) -> Arrays | None:
        """Return the sum `label` of round `number`, if it was stored."""
        return None

    def keep(self, number: int, label: str, arrays: Arrays) -> None:
        """Store a sum, before it is used."""

    def groups(self) -> list[Group]:
        """Return the groups of secure aggregation that were stored."""
        return []

    def keep_groups(self, groups: Sequence[Group]) -> None:
        """Store the groups, before any new one is summed."""

    def released(self) -> frozenset[int]:
        """Return the revoked sites whose groups the operator has allowed to go on."""
        return frozenset()


class _Key(BaseModel):
    key: str = Field(pattern="^[0-9a-f]{64}$")
    terms: Terms


class _Groups(BaseModel):
    sum_groups: list[Group]

    @field_validator("sum_groups")
    @classmethod
    def _are_disjoint(cls, groups: list[Group]) -> list[Group]:
        sites = [site for group in groups for site in group.members]
        if len(set(sites)) < len(sites) or any(len(group.members) < FEWEST for group in groups):
            raise ValueError("the groups overlap, or one is too small")
        return groups


class _Released(BaseModel):
    released: list[NonNegativeInt]


@dataclass(frozen=True)
class StoredPrivacyState(PrivacyState):
    """A private run's key, groups and sums, kept in its folder `secret`."""

    folder: Path = Path()

    def stored(self, number: int, label: str) -> Arrays | None:
        path = self.folder / f"{number}.{label}.safetensors"
        if not os.path.lexists(path):
            return None
        if not _is_sum(path):
            raise damaged(path, "it is not a stored sum")
        with safetensors.safe_open(path, "np") as file:
            check_format(path, int(file.metadata()["format_version"]), FORMAT_VERSION)
        return safetensors.numpy.load_file(path)

    def keep(self, number: int, label: str, arrays: Arrays) -> None:
        content = safetensors.numpy.save(arrays, {"format_version": str(FORMAT_VERSION)})
        write_atomic(self.folder / f"{number}.{label}.safetensors", content, private=True)

    def groups(self) -> list[Group]:
        stored = self._read(GROUPS_FILE)
        return checked(self.folder / GROUPS_FILE, stored, _Groups).sum_groups if stored else []

    def keep_groups(self, groups: Sequence[Group]) -> None:
        self._write(GROUPS_FILE, {"sum_groups": [group._asdict() for group in groups]})

    def released(self) -> frozenset[int]:
        if not (stored := self._read(RELEASED_FILE)):
            return frozenset()
        return frozenset(checked(self.folder / RELEASED_FILE, stored, _Released).released)

    def release(self, site: int) -> None:
        """Allow the rest of a revoked site's group to go on without it."""
        self._write(RELEASED_FILE, {"released": sorted({*self.released(), site})})

    def _read(self, name: str) -> dict[str, Any] | None:
        _refuse_foreign(path := self.folder / name)
        return read_json(path, FORMAT_VERSION) if path.exists() else None

    def _write(self, name: str, content: dict[str, Any]) -> None:
        _refuse_foreign(self.folder / name)
        write_json(self.folder / name, content, FORMAT_VERSION, private=True)


def open_privacy_state(run: Path, config: Config, has_begun: bool) -> PrivacyState | None:
    """Make the key of a run that has not begun. Refuse one that would go past its budget."""
    key_file = run / FOLDER / KEY_FILE
    if has_begun and _is_own(key_file) and not config.privacy.epsilon:
        raise BadInput(
            f"{run} began with differential privacy, so it cannot go on without privacy.epsilon."
        )
    if not config.privacy.name:
        return None
    make_secret_folder(run)
    if not config.privacy.epsilon:
        return _with_groups(run, config, has_begun)
    if has_begun and not key_file.exists():
        raise BadInput(
            f"{key_file} is missing, so this run cannot go on under differential privacy. "
            "Restore that file, or train anew."
        )
    _refuse_foreign(key_file)
    if not key_file.exists():
        fresh = PrivacyState.fresh(config)
        assert fresh.terms
        content = {"key": fresh.key.hex(), "terms": asdict(fresh.terms)}
        write_json(key_file, content, FORMAT_VERSION, private=True)
    stored = checked(key_file, read_json(key_file, FORMAT_VERSION), _Key)
    check_budget(config, stored.terms)
    return StoredPrivacyState(bytes.fromhex(stored.key), stored.terms, run / FOLDER)


def _with_groups(run: Path, config: Config, has_begun: bool) -> PrivacyState:
    """Refuse a served run that has lost its groups. Simulated clients get the same ones again."""
    privacy_state = StoredPrivacyState(folder=run / FOLDER)
    _refuse_foreign(run / FOLDER / RELEASED_FILE)
    could_be_lost = not privacy_state.groups() and has_begun and config.population.env is None
    if could_be_lost and any("groups" in record for record in read_metrics(run)):
        raise BadInput(
            f"{run / FOLDER / GROUPS_FILE} is missing, and sums of other groups would give sites "
            "away. Restore that file, or train anew."
        )
    return privacy_state


def make_secret_folder(run: Path) -> None:
    """Make the folder, and shut others out of fedrac's files in one that was copied."""
    folder = run / FOLDER
    if os.path.lexists(folder) and not folder.is_dir():
        raise _in_the_way(folder)
    folder.mkdir(mode=FOLDER_MODE, exist_ok=True)
    files = [path for path in folder.iterdir() if not path.name.startswith(".")]
    own = [path for path in files if _is_own(path)]
    for path in own:
        path.chmod(OWNER_ONLY)
    if len(own) == len(files):
        folder.chmod(FOLDER_MODE)


def has_sums(run: Path) -> bool:
    return any(_sums(run))


def forget_sums(run: Path, up_to: float) -> None:
    """Delete the sums of the rounds that the checkpoint holds."""
    for path in list(_sums(run)):
        if int(path.name.partition(".")[0]) <= up_to:
            path.unlink()


def discard_privacy_state(run: Path) -> None:
    """Delete the privacy state of a run that never began. Any file of the user's stays."""
    forget_sums(run, 0)
    for name in FIELDS:
        if _is_own(run / FOLDER / name):
            (run / FOLDER / name).unlink()
    with suppress(OSError):
        if (run / FOLDER).stat().st_mode & 0o777 == FOLDER_MODE:
            (run / FOLDER).rmdir()


def _sums(run: Path) -> Iterator[Path]:
    return filter(_is_sum, (run / FOLDER).glob("*.safetensors"))


def _is_sum(path: Path) -> bool:
    if not (SUM_NAME.fullmatch(path.name) and path.is_file()):
        return False
    with suppress(safetensors.SafetensorError, OSError), safetensors.safe_open(path, "np") as file:
        return "format_version" in (file.metadata() or {}) and set(file.keys()) in SUM_ARRAYS
    return False


def _is_own(path: Path) -> bool:
    """Return whether fedrac wrote this file of the secret folder."""
    if path.name not in FIELDS:
        return _is_sum(path)
    with suppress(BadInput, ValueError, OSError):
        content = parse_json(read_bytes(path, LARGEST_JSON)) if path.is_file() else None
        fields = {"format_version", *FIELDS[path.name]}
        return isinstance(content, dict) and content.keys() >= fields
    return False


def _refuse_foreign(path: Path) -> None:
    if os.path.lexists(path) and not _is_own(path):
        raise _in_the_way(path)


def _in_the_way(path: Path) -> BadInput:
    return BadInput(
        f"{path} is not fedrac's, or is damaged, and a private run needs that name. "
        "Move it, restore it from a copy, or use another folder."
    )
