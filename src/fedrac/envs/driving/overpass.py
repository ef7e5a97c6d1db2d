"""Downloading an area's roads from an Overpass API server.

The rules for its public servers: https://dev.overpass-api.de/overpass-doc/en/preface/commons.html
Their operators add: say who you are, send one request at a time, and wait 30 s after a 429.
"""

import gzip
import html
import math
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from time import sleep, time
from typing import NamedTuple

from filelock import FileLock

from fedrac.core.errors import BadInput, RunFailed, import_extra
from fedrac.core.files import cache_folder, write_atomic
from fedrac.core.version import __version__
from fedrac.envs.driving import osm
from fedrac.envs.driving.areas import Area
from fedrac.envs.driving.maps import MAX_MEGABYTES, unpacked
from fedrac.envs.driving.osm import BadMap, is_html, within

httpx = import_extra("httpx", "sumo")

USER_AGENT = f"fedrac/{__version__} (street maps for reinforcement learning research)"
QUERY_SECONDS = 90
PAUSES = (30, 60, 120, 240)  # seconds before each further try; the server sends no Retry-After
BUSY = (429, 502, 503, 504)
BUSY_WORDS = re.compile("rate_limited|too busy|Dispatcher_Client")
ERROR_LINE = re.compile(r"\bError(?:</strong>)?:(.*?)(?:</p>|$)", re.DOTALL)
KEPT = "Maps that have arrived are kept."


class Answer(NamedTuple):
    """A server's reply to one query."""

    status: int
    body: bytes

    @property
    def is_data(self) -> bool:
        return self.status == 200 and not is_html(self.body)

    @property
    def is_busy(self) -> bool:
        """Return whether the server is busy. With a status of 200, only its words tell."""
        return self.status in BUSY or (self.status == 200 and bool(BUSY_WORDS.search(str(self))))

    def __str__(self) -> str:
        if self.is_data:
            return "HTTP 200"
        status = "an HTML page" if self.status == 200 else f"HTTP {self.status}"
        if line := ERROR_LINE.search(self.body[:20_000].decode(errors="replace")):
            return f"{status} (Error: {osm.one_line(html.unescape(line[1]))})"
        return status


def fetch_area(area: Area, path: Path, server: str, tell: Callable[[str], None]) -> None:
    """Save an area's roads as gzipped OSM XML, whole or not at all."""
    lock = cache_folder("overpass.lock")
    try:
        for folder in (lock.parent, path.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):  # one request at a time, from however many terminals
            xml = _download(roads_query(area), server, tell)
        if osm.is_sumo_network(xml):
            raise BadMap("it is not OpenStreetMap data.")
        osm.roads_only(xml)  # a failed query also arrives as a 200, so read it to its end
        write_atomic(path, gzip.compress(xml, mtime=0))
    except BadMap as error:
        raise RunFailed(f"The answer for {path.name} was not saved: {error}") from error
    except OSError as error:
        raise BadInput(f"Cannot save {path}: {error}.") from error


def roads_query(area: Area) -> str:
    """Return a query for the roads that touch the box, and for their nodes within it."""
    box = ",".join(f"{degrees:.7f}" for degrees in area)
    roads = f'way["highway"~"^({"|".join(osm.ROAD_CLASSES)})$"]({box});'
    return f"[out:xml][timeout:{QUERY_SECONDS}];({roads}node(w)({box}););out;"


def _download(query: str, server: str, tell: Callable[[str], None]) -> bytes:
    note = cache_folder(
        "overpass.busy"
    )  # names a server that is owed a pause, even by a new command
    if note.exists() and note.read_bytes() == server.encode():
        owed = min(math.ceil(note.stat().st_mtime + PAUSES[0] - time()), PAUSES[0])
        if owed > 0:
            tell(f"The server was busy a moment ago. Waiting {owed} s.")
            sleep(owed)
        note.unlink()
    for pause in (*PAUSES, None):
        answer = _post(query, server)
        if answer.is_data:
            return answer.body
        if answer.is_busy:
            write_atomic(note, server)
        if not (answer.is_busy and pause):
            break
        tell(f"The server is busy: {answer}. Trying again in {pause} s.")
        sleep(pause)
        note.unlink()
    cure = "Asking again will not help" if 300 <= answer.status < 429 else "Try again later"
    raise RunFailed(
        f"{server} answered with {answer}. {cure}. --server names another server. {KEPT}"
    )


def _post(query: str, server: str) -> Answer:
    try:
        with httpx.stream(
            "POST",
            server,
            data={"data": query},
            headers={"User-Agent": USER_AGENT, "Accept-Encoding": "gzip"},
            timeout=httpx.Timeout(QUERY_SECONDS + 30, connect=15),  # a query may queue first
        ) as response:
            return Answer(response.status_code, _body(response.iter_raw()))
    except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
        raise BadInput(f"The server '{server}' is not an http:// or https:// address.") from error
    except (httpx.HTTPError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise RunFailed(
            f"No whole answer came from {server}: {error}. Check the connection and run the "
            f"command again. {KEPT}"
        ) from error


def _body(chunks: Iterable[bytes]) -> bytes:
    """Unpacked here, because httpx would unpack without limit."""
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            file.write(chunk)
            within(MAX_MEGABYTES, file.tell() / 1e6, "MB of XML")
        file.seek(0)
        body = unpacked(file)
    within(MAX_MEGABYTES, len(body) / 1e6, "MB of XML")
    return body
