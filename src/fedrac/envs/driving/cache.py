"""Converted maps, kept under a hash of their source and sealed with a hash of their own."""

import functools
import hashlib
import importlib.metadata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from fedrac.core.errors import BadInput
from fedrac.core.files import cache_folder, write_atomic
from fedrac.envs.driving import osm
from fedrac.envs.driving.maps import other_format_cure, read_map
from fedrac.envs.driving.osm import BadMap

FORMAT = 1  # raise it whenever the same map would convert to another network

Version = tuple[int, ...] | None  # changes when a file does


def converted(path: Path, side: str, convert: Callable[[bytes, str], bytes]) -> Path:
    """Return the file of a map's network. `convert` makes it, if it is missing or damaged."""
    folder = cache_folder("networks").absolute()
    if "," in str(folder):
        raise BadInput(f"SUMO cannot read from {folder}. Set FEDRAC_CACHE to a path with no comma.")
    file = folder / f"{checked_key(path)}-{side}.net.xml"
    try:
        if not _is_whole(file, version(file)):
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(file.with_suffix(".lock")), _named(path):
                if not _is_whole(file, version(file)):  # else another worker was first
                    network = convert(read_map(path), side)
                    write_atomic(file, network + _seal(network))
    except OSError as error:
        raise BadInput(
            f"Cannot keep the network of {path} in {folder}: {error.strerror}. "
            "Set FEDRAC_CACHE to a folder that you can write to."
        ) from error
    return file


def checked_key(path: Path) -> str:
    """Return a map's key in the cache, or refuse a map that is damaged or past a limit."""
    return _checked_key(path, version(path))


def version(file: Path) -> Version:
    """Return what changes whenever `file` does, or None if there is no such file."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.lru_cache(maxsize=1024)
def _checked_key(path: Path, _version: Version) -> str:
    xml = read_map(path)
    digest = hashlib.sha256(f"{FORMAT} {_sumo_version()}\n".encode())
    digest.update(xml)
    key = digest.hexdigest()[:32]
    if not any(cache_folder("networks").glob(f"{key}-*.net.xml")):  # else it has passed before
        with _named(path):
            osm.check_map(xml)
    return key


def _sumo_version() -> str:
    return next(
        (sumo.version for sumo in importlib.metadata.distributions(name="eclipse-sumo")), ""
    )


def _seal(network: bytes) -> bytes:
    return f"<!-- sha256 {hashlib.sha256(network).hexdigest()} -->\n".encode()


@functools.lru_cache(maxsize=256)
def _is_whole(file: Path, version: Version) -> bool:
    content = file.read_bytes() if version else b""
    length = len(_seal(b""))
    return content[-length:] == _seal(content[:-length])


@contextmanager
def _named(path: Path) -> Iterator[None]:
    try:
        yield
    except BadMap as error:
        cure = other_format_cure(path)
        problem = f"fedrac does not read this format. {cure}" if cure else error
        raise BadInput(f"{path}: {problem}") from error
