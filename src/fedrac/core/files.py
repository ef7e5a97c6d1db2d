"""Reading users' text, and writing any file whole or not at all."""

import io
import itertools
import os
import secrets
import string
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from fedrac.core.errors import BadInput

PARTIAL_SUFFIX = ".partial"
OWNER_ONLY = 0o600
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")


def numbered(name: str) -> Iterator[str]:
    """Yield `name`, and then `name`-2, `name`-3 and so on without end."""
    yield name
    for number in itertools.count(2):
        yield f"{name}-{number}"


def cache_folder(name: str) -> Path:
    """Return a folder in the user's cache, which FEDRAC_CACHE moves. It may not exist yet."""
    import platformdirs  # here, so that `load_policy` works without it

    return Path(os.environ.get("FEDRAC_CACHE") or platformdirs.user_cache_dir("fedrac")) / name


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block succeeds.

    Only its owner can read a `private` file. A reader, or a process that was killed half way,
    finds the old file or the new one.
    """
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        if private:
            scratch.touch(OWNER_ONLY)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        if error.errno and str(error.filename or scratch) == str(scratch):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with suppress(OSError):
            scratch.unlink()


def remove_scratch_files(folder: Path) -> None:
    """Delete what `replacing` left in `folder` when its process was killed."""
    for leftover in folder.glob(f".*.{'[0-9a-f]' * 8}{PARTIAL_SUFFIX}"):
        leftover.unlink()


def write_atomic(path: Path, content: bytes | str, private: bool = False) -> None:
    """Replace a file in one step. Only its owner can read a `private` one."""
    with replacing(path, private) as scratch:
        # Under an ASCII locale, what was typed on the command line arrives as escaped bytes.
        raw = content.encode(errors="surrogateescape") if isinstance(content, str) else content
        scratch.write_bytes(raw)


def cached_bytes(folder: str, key: str, make: Callable[[], bytes]) -> bytes:
    """Return what `make` gave for this key before. A damaged or read-only cache only costs time."""
    path = cache_folder(folder) / sha256(key.encode()).hexdigest()
    with suppress(OSError):
        digest, _, content = path.read_bytes().partition(b"\n")
        if digest == sha256(content).hexdigest().encode():
            return content
    content = make()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, b"\n".join([sha256(content).hexdigest().encode(), content]))
    return content


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Read a file, or raise BadInput if it is unreadable or larger than `max_bytes`."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            raw = file.read(size or max_bytes + 1) if size <= max_bytes else b""
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    if max(size, len(raw)) > max_bytes:
        raise BadInput(f"{path} is larger than the limit of {max_bytes / 1e6:g} MB.")
    return raw


def read_text(
    path: Path,
    max_bytes: int,
    encoding: str | None = None,
    cure: str = "Save it as plain text, in UTF-8.",
) -> tuple[str, str]:
    """Return a user's text file, and its encoding: the one given, or else one of ENCODINGS."""
    raw = read_bytes(path, max_bytes)
    encoding = encoding or encoding_of(raw)
    if encoding is None:
        raise BadInput(f"{path} is not a text file. {cure}")
    try:
        return io.TextIOWrapper(io.BytesIO(raw), encoding).read(), encoding
    except UnicodeError:
        raise BadInput(f"{path} is not text in {encoding}. {cure}") from None


def encoding_of(raw: bytes) -> str | None:
    """Return which of ENCODINGS the text `raw` has, or None if it is no text."""
    import chardet  # here, so that `load_policy` works without it

    sample = raw.lstrip(string.ascii_letters.encode())  # or a header "BMI" marks a bitmap
    sample = sample.replace(b"\x1b", b" ")  # or a colour code in a cell marks a binary file
    found = chardet.detect(
        sample, max_bytes=len(raw) + 1, include_encodings=ENCODINGS, compat_names=False
    )
    return found.get("encoding")


def damaged(path: Path, cause: object) -> BadInput:
    return BadInput(f"{path} is damaged ({cause}). Restore it from a copy, or train again.")


def check_format(path: Path, found: int, newest: int) -> None:
    """Raise BadInput if a file's format is newer than this fedrac can read."""
    if found > newest:
        raise BadInput(
            f"{path} comes from a newer fedrac: it has format version {found}, "
            f"and this one reads up to {newest}. Upgrade fedrac."
        )
