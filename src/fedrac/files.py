"""Where cached files go, and how any file is written whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

PARTIAL_SUFFIX = ".partial"


def cache_folder(name: str) -> Path:
    """A folder in the user's cache, which FEDRAC_CACHE moves. It may not exist yet."""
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
