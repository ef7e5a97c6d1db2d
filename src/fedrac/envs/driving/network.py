"""From a map file to a SUMO network in which a car can drive for ever."""

import functools
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fedrac.core.errors import import_extra
from fedrac.envs.driving import cache, osm
from fedrac.envs.driving.osm import BadMap
from fedrac.envs.driving.simulator import netconvert, sumo_home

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
    """Return the network of a map file, for traffic that keeps to the left or the right."""
    sumo_home()  # says how to install SUMO, if it is missing
    file = cache.converted(path, side, _convert)
    return _remembered_network(file, cache.version(file))


@functools.lru_cache(maxsize=256)
def _remembered_network(file: Path, _version: cache.Version) -> RoadNetwork:
    return _read_network(file)


def _convert(xml: bytes, side: str) -> bytes:
    # Fixed names in a scratch folder: netconvert would split the user's own at a comma.
    with tempfile.TemporaryDirectory(prefix="fedrac-") as scratch:
        folder = Path(scratch)
        if osm.is_sumo_network(xml):
            (folder / "map").write_bytes(xml)
            source = ["--sumo-net-file", "map"]
        else:
            (folder / "map").write_bytes(osm.roads_only(xml))
            source = ["--osm-files", "map", *_osm_options(side)]
        netconvert([*source, "--keep-edges.by-vclass", "passenger", "-o", "all.net.xml"], folder)

        kept = _read_network(folder / "all.net.xml").turns
        if len(kept) < 2:
            raise BadMap("its roads form no circuit that a car could keep driving round.")
        (folder / "kept").write_text("\n".join(kept), encoding="utf-8")
        netconvert(["-s", "all.net.xml", "--keep-edges.input-file", "kept", "-o", "out"], folder)
        return (folder / "out").read_bytes()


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
    """Return the largest strongly connected part, in which every edge leads to every other."""
    number = {edge: n for n, edge in enumerate(turns)}
    links = [(number[edge], number[turn]) for edge in turns for turn in turns[edge]]
    if not links:
        return {}
    graph = coo_array(([1] * len(links), tuple(zip(*links, strict=True))), (len(turns),) * 2)
    _, parts = connected_components(graph, connection="strong")
    [(largest, _)] = Counter(parts).most_common(1)
    kept = {edge for edge, part in zip(turns, parts, strict=True) if part == largest}
    return {edge: [t for t in turns[edge] if t in kept] for edge in turns if edge in kept}
