"""Map files: finding them, naming them, and reading them within a limit on size."""

import gzip
import zlib
from pathlib import Path

from fedrac.core.errors import BadInput
from fedrac.core.files import cache_folder

SUFFIXES = (".osm", ".osm.gz", ".osm.xml", ".osm.xml.gz", ".net.xml", ".net.xml.gz")
MAX_MEGABYTES = 100  # of XML, after unpacking
CREDIT = "Map data © OpenStreetMap contributors"


def find_maps(folder: Path | None) -> list[Path]:
    """The map files in a folder, sorted. None is the folder that `fedrac maps fetch` fills."""
    where = fetched_maps_folder() if folder is None else folder
    if where.is_file():
        raise BadInput(f"{where} is a file. Name the folder that holds the maps.")
    try:
        maps = sorted(filter(_is_map, where.iterdir())) if where.exists() else []
    except OSError as error:
        raise BadInput(f"{where}: cannot list the maps: {error.strerror}.") from error
    if maps:
        return maps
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
    """A map's file name, less its suffix."""
    suffix = next((s for s in SUFFIXES if path.name.lower().endswith(s)), "")
    return path.name[: len(path.name) - len(suffix)]


def read_map(path: Path) -> bytes:
    """A map's XML. Its first bytes say whether it is packed, as browsers unpack but keep `.gz`."""
    limit = MAX_MEGABYTES * 10**6
    try:
        with path.open("rb") as file:
            packed = file.peek(2).startswith(b"\x1f\x8b")
            content = (gzip.GzipFile(fileobj=file) if packed else file).read(limit + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"{path}: the gzip data is cut short or damaged. Fetch it again.") from error
    except OSError as error:
        raise BadInput(f"{path}: cannot read the map: {error.strerror}.") from error
    if len(content) > limit:
        raise BadInput(
            f"{path}: the map is past the limit of {MAX_MEGABYTES} MB of XML. "
            "Export a smaller area, or only its roads."
        )
    return content


def _is_map(path: Path) -> bool:
    # Hidden files include the "._name.osm" companions that macOS leaves on shared drives.
    named_like_one = path.name.lower().endswith(SUFFIXES) and not path.name.startswith(".")
    return named_like_one and not path.is_dir()
