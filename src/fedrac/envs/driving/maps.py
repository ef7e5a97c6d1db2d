"""Map files: finding them, naming them, and reading them within a limit on size."""

import functools
import gzip
import logging
import stat
import zlib
from io import BufferedRandom, BufferedReader
from pathlib import Path

from fedrac.core.errors import BadInput
from fedrac.core.files import cache_folder

_warn_once = functools.lru_cache(1024)(logging.getLogger("fedrac").warning)

SUFFIXES = (".osm", ".osm.gz", ".osm.xml", ".osm.xml.gz", ".net.xml", ".net.xml.gz")
MAX_MEGABYTES = 100  # of XML, after unpacking
MAX_NAMED = 20  # of the files in a folder that are not read
CREDIT = "Map data © OpenStreetMap contributors"

NOTES = (".md", ".txt", ".pdf", ".png", ".svg", ".jpg", ".toml", ".csv", ".py")
CURES = {
    (".bz2", ".xz", ".zst", ".zip", ".7z", ".tar", ".tar.gz", ".tgz"): "Unpack it.",
    (".pbf", ".o5m", ".opl"): "Convert it: osmium cat FILE -o NAME.osm.gz",
    (".json", ".geojson", ".graphml", ".gpkg", ".shp", ".kml"): "Export the area as OSM XML.",
}


def find_maps(folder: Path | None) -> list[Path]:
    """Return the map files in a folder, sorted. None is the one that `fedrac maps fetch` fills.

    Whatever else might be a map is named with its cure: in a warning, or the error if none is read.
    """
    where = fetched_maps_folder() if folder is None else folder
    if where.is_file():
        raise BadInput(f"{where} is a file. Name the folder that holds the maps.")
    try:
        entries = sorted(filter(_is_visible, where.iterdir())) if where.exists() else []
    except OSError as error:
        raise BadInput(f"{where}: cannot list the maps: {error.strerror}.") from error
    unread = [f"{path} is not read. {_cure(path)}" for path in entries if _may_hide_a_map(path)]
    if len(unread) > MAX_NAMED:
        unread[MAX_NAMED:] = [f"Nor are {len(unread) - MAX_NAMED} more in {where}."]
    if maps := list(filter(_is_map, entries)):
        for line in unread:
            _warn_once(line)
        return maps
    if unread:
        raise BadInput("\n".join([f"{where} holds no .osm, .osm.gz or .net.xml file.", *unread]))
    if folder is None:
        raise BadInput(
            "There are no maps yet. Run `fedrac maps fetch` to download the paper's ten areas, "
            "or set population.maps to a folder of your own."
        )
    problem = "holds no .osm, .osm.gz or .net.xml file" if where.exists() else "does not exist"
    raise BadInput(
        f"The folder of maps {where} {problem}. `fedrac maps fetch --out FOLDER` downloads some."
    )


def fetched_maps_folder() -> Path:
    return cache_folder("maps")


def map_name(path: Path) -> str:
    """Return a map's file name without its suffix."""
    suffix = next((s for s in SUFFIXES if path.name.lower().endswith(s)), "")
    return path.name[: len(path.name) - len(suffix)]


def read_map(path: Path) -> bytes:
    """Return a map's XML, or raise BadInput."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise BadInput(f"{path} is not a file. Name one map.")
        with path.open("rb") as file:
            xml = unpacked(file)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(
            f"{path}: the gzip data is cut short or damaged. Delete it, and fetch it again."
        ) from error
    except OSError as error:
        raise BadInput(f"{path}: cannot read the map: {error.strerror}.") from error
    if len(xml) > MAX_MEGABYTES * 10**6:
        raise BadInput(
            f"{path}: the map is past the limit of {MAX_MEGABYTES} MB of XML. "
            "Export a smaller area, or only its roads."
        )
    return xml


def unpacked(file: BufferedReader | BufferedRandom) -> bytes:
    """Return a file's content, up to a byte past the limit.

    The content says whether it is gzip, as browsers unpack a file but keep its `.gz`.
    """
    source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    return source.read(MAX_MEGABYTES * 10**6 + 1)


def other_format_cure(path: Path) -> str | None:
    """Return what to do with a file whose name shows a format that fedrac does not read."""
    return next((cure for ends, cure in CURES.items() if path.name.lower().endswith(ends)), None)


def _cure(path: Path) -> str:
    if path.is_dir():
        return "Move its maps up, or name that folder."
    return other_format_cure(path) or "If it is a map, end its name in .osm, .osm.gz or .net.xml."


def _is_visible(path: Path) -> bool:
    # Hidden files include the "._name.osm" companions that macOS leaves on shared drives.
    return not path.name.startswith(".") and path.name.lower() not in ("thumbs.db", "desktop.ini")


def _is_map(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) and not path.is_dir()


def _may_hide_a_map(path: Path) -> bool:
    if path.is_dir():
        return any(_is_map(inner) or other_format_cure(inner) for inner in path.glob("[!.]*"))
    name = path.name.lower()
    is_note = name.endswith(NOTES) and not name.endswith((".osm.txt", ".xml.txt"))
    return not (_is_map(path) or is_note)
