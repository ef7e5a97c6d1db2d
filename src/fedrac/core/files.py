"""Reading users' text, and writing any file whole or not at all."""

import codecs
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedrac.core.errors import BadInput

PARTIAL_SUFFIX = ".partial"


def cache_folder(name: str) -> Path:
    """A folder in the user's cache, which FEDRAC_CACHE moves. It may not exist yet."""
    import platformdirs  # here, so that `load_policy` works without it

    return Path(os.environ.get("FEDRAC_CACHE") or platformdirs.user_cache_dir("fedrac")) / name


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block succeeds.

    A reader, or a process that was killed half way, finds the old file or the new one.
    """
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes | str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def read_text(path: Path, max_bytes: int) -> str:
    """A user's text file: UTF-8, UTF-16 with its byte order mark, or else Windows-1252."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    if len(raw) > max_bytes:
        raise BadInput(f"{path} is larger than the limit of {max_bytes / 1e6:g} MB.")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if wide else ["utf-8-sig", "cp1252"]:
        with suppress(UnicodeDecodeError):
            if "\0" not in (text := raw.decode(encoding)):
                return text
    raise BadInput(f"{path} is not a text file. Save it as plain text or CSV, in UTF-8.")


def check_format(path: Path, found: int, newest: int) -> None:
    if found > newest:
        raise BadInput(
            f"{path} comes from a newer fedrac: it has format version {found}, "
            f"and this one reads up to {newest}. Upgrade fedrac."
        )
