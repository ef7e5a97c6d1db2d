"""Downloading an area's roads from an Overpass API server.

The rules for its public servers: https://dev.overpass-api.de/overpass-doc/en/preface/commons.html
"""

import gzip
from collections.abc import Callable
from pathlib import Path
from time import sleep

from filelock import FileLock

from fedrac.core.errors import BadInput, RunFailed, import_extra
from fedrac.core.files import cache_folder, write_whole
from fedrac.core.version import __version__
from fedrac.envs.driving import osm
from fedrac.envs.driving.areas import Area
from fedrac.envs.driving.maps import MAX_MEGABYTES

httpx = import_extra("httpx", "sumo")

USER_AGENT = f"fedrac/{__version__} (street maps for reinforcement learning research)"
QUERY_SECONDS = 90
BUSY = (429, 504)  # we have no slot left; the server has no capacity left
PAUSES = (15, 30, 60, 120)  # seconds before each further try
LONGEST_PAUSE = 300


def fetch_area(area: Area, path: Path, server: str, tell: Callable[[str], None]) -> None:
    """Save an area's roads as gzipped OSM XML, whole or not at all."""
    lock = cache_folder("overpass.lock")
    try:
        for folder in (lock.parent, path.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):  # one request at a time, from however many terminals
            xml = _download(roads_query(area), server, tell)
        if osm.is_sumo_network(xml):
            raise osm.BadMap("it is not OpenStreetMap data.")
        osm.roads_only(xml)  # a failed query also arrives as a 200, so read it to its end
        write_whole(path, gzip.compress(xml, mtime=0))
    except osm.BadMap as error:
        raise RunFailed(f"The answer for {path.name} was not saved: {error}") from error
    except OSError as error:
        raise BadInput(f"Cannot save {path}: {error}.") from error


def roads_query(area: Area) -> str:
    """The roads that touch the box, and those of their nodes that lie in it."""
    box = ",".join(f"{degrees:.7f}" for degrees in area)
    roads = f'way["highway"~"^({"|".join(osm.ROAD_CLASSES)})$"]({box});'
    return f"[out:xml][timeout:{QUERY_SECONDS}];({roads}node(w)({box}););out;"


def _download(query: str, server: str, tell: Callable[[str], None]) -> bytes:
    for pause in (*PAUSES, None):
        status, retry_after, body = _post(query, server)
        if status not in BUSY or pause is None:
            break
        pause = min(int(retry_after), LONGEST_PAUSE) if retry_after.isdecimal() else pause
        tell(f"The server is busy (HTTP {status}). Trying again in {pause} s.")
        sleep(pause)
    if status != 200:
        raise RunFailed(
            f"{server} answered HTTP {status}. Run the command again later, or name another "
            "server with --server. Maps that have arrived are kept."
        )
    return body


def _post(query: str, server: str) -> tuple[int, str, bytes]:
    """The answer's status, its Retry-After header and its body."""
    try:
        with httpx.stream(
            "POST",
            server,
            data={"data": query},
            headers={"User-Agent": USER_AGENT},
            timeout=httpx.Timeout(QUERY_SECONDS + 30, connect=15),  # a query may queue first
        ) as response:
            body = bytearray()
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > MAX_MEGABYTES * 10**6:
                    raise osm.BadMap(f"it is past the limit of {MAX_MEGABYTES} MB of XML.")
            return response.status_code, response.headers.get("Retry-After", ""), bytes(body)
    except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
        raise BadInput(f"The server '{server}' is not an http:// or https:// address.") from error
    except httpx.HTTPError as error:
        raise RunFailed(
            f"No whole answer came from {server}: {error}. Check the connection and run the "
            "command again. Maps that have arrived are kept."
        ) from error
