"""From a map file to a SUMO network in which a car can drive for ever, cached by content."""

import functools
import hashlib
import importlib.metadata
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fedrac.core.errors import BadInput, import_extra
from fedrac.core.files import cache_folder, write_whole
from fedrac.envs.driving import osm
from fedrac.envs.driving.maps import read_map
from fedrac.envs.driving.simulator import netconvert, sumo_home

FORMAT = 1  # raise it whenever the same map would convert to another network

Line = list[tuple[float, float]]


@dataclass(frozen=True, eq=False)
class RoadNetwork:
    """A converted map. An edge is one direction of a street, from a junction to the next."""

    file: Path
    lengths: dict[str, float]  # of each edge, in metres
    turns: dict[str, list[str]]  # the edges that each edge leads to
    lanes: list[Line]
    junctions: list[Line]  # outlines


def load_network(path: Path, side: str) -> RoadNetwork:
    """The network of a map file, for traffic that keeps to the left or the right."""
    try:
        status = path.stat()
    except OSError as error:
        raise BadInput(f"{path}: cannot read the map: {error.strerror}.") from error
    version = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
    return _load(path, side, cache_folder("networks").absolute(), version)


@functools.lru_cache(maxsize=256)
def _load(path: Path, side: str, cache: Path, _version: tuple[int, ...]) -> RoadNetwork:
    if "," in str(cache):
        raise BadInput(f"SUMO cannot read from {cache}. Set FEDRAC_CACHE to a path with no comma.")
    xml = read_map(path)
    file = cache / f"{_cache_key(xml, side)}.net.xml"
    try:
        if not file.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(file.with_suffix(".lock")):
                if not file.exists():  # else another worker converted it while this one waited
                    write_whole(file, _convert(xml, side))
    except osm.BadMap as error:
        raise BadInput(f"{path}: {error}") from error
    except OSError as error:
        raise BadInput(
            f"Cannot keep the network of {path} in {cache}: {error.strerror}. "
            "Set FEDRAC_CACHE to a folder that you can write to."
        ) from error
    return _read_network(file)


def _cache_key(xml: bytes, side: str) -> str:
    sumo_home()  # says how to install SUMO, if it is missing
    recipe = f"{FORMAT} {importlib.metadata.version('eclipse-sumo')} {side}\n"
    return hashlib.sha256(recipe.encode() + xml).hexdigest()[:32]


def _convert(xml: bytes, side: str) -> bytes:
    # Fixed names in a scratch folder: netconvert would split the user's own at a comma.
    with tempfile.TemporaryDirectory(prefix="fedrac-") as scratch:
        folder = Path(scratch)
        if osm.is_sumo_network(xml):
            _check_ready_network(xml)
            (folder / "map").write_bytes(xml)
            source = ["--sumo-net-file", "map"]
        else:
            (folder / "map").write_bytes(osm.roads_only(xml))
            source = ["--osm-files", "map", *_osm_options(side)]
        netconvert([*source, "--keep-edges.by-vclass", "passenger", "-o", "all.net.xml"], folder)

        kept = _read_network(folder / "all.net.xml").turns
        if len(kept) < 2:
            raise osm.BadMap("its roads form no circuit that a car could keep driving round.")
        (folder / "kept").write_text("\n".join(kept), encoding="utf-8")
        netconvert(["-s", "all.net.xml", "--keep-edges.input-file", "kept", "-o", "out"], folder)
        return (folder / "out").read_bytes()


def _check_ready_network(xml: bytes) -> None:
    edges = sum(e.tag == "edge" and "from" in e.attrib for e in osm.top_level_elements(xml))
    if not edges:
        raise osm.BadMap("it has no roads that cars may use.")
    osm.check_road_count(edges)


def _osm_options(side: str) -> list[str]:
    type_maps = sumo_home() / "data" / "typemap"
    return [
        "--type-files",
        f"{type_maps / 'osmNetconvert.typ.xml'},{type_maps / 'osmNetconvertUrbanDe.typ.xml'}",
        "--geometry.remove",
        "--junctions.join",
        "--no-turnarounds.except-deadend",
        *(["--lefthand"] if side == "left" else []),
    ]


def _read_network(file: Path) -> RoadNetwork:
    net = import_extra("sumolib", "sumo").net.readNet(str(file), withFoes=False, lxml=False)
    turns = largest_circuit({edge.getID(): _next_edges(edge) for edge in net.getEdges()})
    edges = [net.getEdge(name) for name in turns]
    return RoadNetwork(
        file=file,
        lengths={edge.getID(): edge.getLength() for edge in edges},
        turns=turns,
        lanes=[lane.getShape() for edge in edges for lane in edge.getLanes()],
        junctions=[node.getShape() for node in net.getNodes() if len(node.getShape()) > 2],
    )


def _next_edges(edge: Any) -> list[str]:
    return sorted(following.getID() for following in edge.getAllowedOutgoing("passenger"))


def largest_circuit(turns: dict[str, list[str]]) -> dict[str, list[str]]:
    """The largest strongly connected part, in which every edge leads to every other."""
    number = {edge: n for n, edge in enumerate(turns)}
    links = [(number[edge], number[turn]) for edge in turns for turn in turns[edge]]
    if not links:
        return {}
    graph = coo_array(([1] * len(links), tuple(zip(*links, strict=True))), (len(turns),) * 2)
    _, parts = connected_components(graph, connection="strong")
    [(largest, _)] = Counter(parts).most_common(1)
    kept = {edge for edge, part in zip(turns, parts, strict=True) if part == largest}
    return {edge: [t for t in turns[edge] if t in kept] for edge in turns if edge in kept}
