"""A protected run's folder `secret`, which only its owner can open."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors.numpy
from pydantic import BaseModel, Field

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.documents import checked, read_json, write_json
from fedrac.core.errors import BadInput
from fedrac.core.files import check_format, damaged, write_whole
from fedrac.federation.privacy.accounting import Terms, check_budget
from fedrac.federation.privacy.ledger import Ledger

FORMAT_VERSION = 1
FOLDER, KEY_FILE, SUMS = "secret", "key.json", "[0-9]*.safetensors"


class _Key(BaseModel):
    key: str = Field(pattern="^[0-9a-f]{64}$")
    terms: Terms


@dataclass(frozen=True)
class StoredLedger(Ledger):
    folder: Path = Path()

    def once(self, number: int, label: str, work_out: Callable[[], Arrays]) -> Arrays:
        path = self.folder / f"{number}.{label}.safetensors"
        if not path.exists():
            arrays, version = work_out(), {"format_version": str(FORMAT_VERSION)}
            write_whole(path, safetensors.numpy.save(arrays, version))
            return arrays
        try:
            with safetensors.safe_open(path, "np") as file:
                check_format(path, int(file.metadata()["format_version"]), FORMAT_VERSION)
            return safetensors.numpy.load_file(path)
        except safetensors.SafetensorError as error:
            raise damaged(path, error) from None


def open_ledger(run: Path, config: Config, has_begun: bool) -> Ledger | None:
    """Make the key of a run that has not begun. Refuse one that would go past its budget."""
    folder = run / FOLDER
    has_key = (file := folder / KEY_FILE).exists()
    if has_begun and has_key != bool(config.privacy.epsilon):
        raise BadInput(
            f"{run} began with differential privacy, so it cannot go on without privacy.epsilon."
            if has_key
            else f"{file} is missing, so this run cannot go on under differential privacy. "
            "Restore that file, or train anew."
        )
    if not config.privacy.name:
        return None
    make_secret_folder(run)
    if not config.privacy.epsilon:
        return StoredLedger(folder=folder)
    if not has_key:
        fresh = Ledger.fresh(config)
        assert fresh.terms
        write_json(file, {"key": fresh.key.hex(), "terms": asdict(fresh.terms)}, FORMAT_VERSION)
        file.chmod(0o600)
    stored = checked(file, read_json(file, FORMAT_VERSION), _Key)
    check_budget(config, stored.terms)
    return StoredLedger(bytes.fromhex(stored.key), stored.terms, folder)


def make_secret_folder(run: Path) -> None:
    """One that is there already may be a copy, which anyone can open."""
    (run / FOLDER).mkdir(mode=0o700, exist_ok=True)
    (run / FOLDER).chmod(0o700)


def has_sums(run: Path) -> bool:
    return any((run / FOLDER).glob(SUMS))


def forget_sums(run: Path, up_to: float) -> None:
    """Those of the rounds that the checkpoint holds."""
    for path in (run / FOLDER).glob(SUMS):
        if int(path.name.partition(".")[0]) <= up_to:
            path.unlink()


def discard_ledger(run: Path) -> None:
    """That of a run which never began. Any other file of the user's stays."""
    forget_sums(run, 0)
    (run / FOLDER / KEY_FILE).unlink(missing_ok=True)
    with suppress(OSError):
        (run / FOLDER).rmdir()
