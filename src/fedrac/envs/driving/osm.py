"""Reading a map's XML: what kind of file it is, and the roads in an OpenStreetMap export."""

import itertools
import re
from contextlib import suppress
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from fedrac.envs.driving.elements import (
    CHUNK,
    BadMap,
    DamagedXml,
    check_brackets,
    is_plain,
    root_tag,
    top_level_elements,
    within,
)

MAX_ROADS = 5000  # SUMO loads the whole network at every reset
MAX_PARTS = 500_000  # the points and tags of all roads
LONGEST_TAG = 255  # OpenStreetMap's own limit

_LINKED = ("motorway", "trunk", "primary", "secondary", "tertiary")
ROAD_CLASSES = (
    *_LINKED,
    *(f"{road}_link" for road in _LINKED),
    "unclassified",
    "residential",
    "living_street",
)
_ROAD_TAG = re.compile(rf"highway[\"'] v=[\"'](?:{'|'.join(ROAD_CLASSES)})[\"']".encode())

Places = dict[str, tuple[str, str]]  # each node's latitude and longitude


class Road(NamedTuple):
    """An OpenStreetMap way that cars may use."""

    nodes: list[str]
    tags: dict[str, str]

    @property
    def parts(self) -> int:
        return len(self.nodes) + len(self.tags)


def is_sumo_network(xml: bytes) -> bool:
    """Return True for a SUMO network and False for an OpenStreetMap export. Refuse all else."""
    tag = root_tag(xml)
    if tag not in ("osm", "net"):
        raise BadMap(f"its XML starts with <{tag[:40]}>, where a map has <osm> or <net>.")
    return tag == "net"


def check_map(xml: bytes) -> None:
    """Refuse a file of either kind that is damaged, past a limit or without roads."""
    if not is_sumo_network(xml):
        _roads(xml)
        return
    check_brackets(xml)
    edges = (e for e in top_level_elements(xml) if e.tag == "edge" and "from" in e.attrib)
    count = sum(1 for _ in itertools.islice(edges, MAX_ROADS + 1))
    within(MAX_ROADS, count, "roads")
    if not count:
        raise BadMap("it has no roads that cars may use.")


def roads_only(xml: bytes) -> bytes:
    """Return an export reduced to the roads for cars, without traffic lights or relations."""
    roads = _roads(xml)
    places = _places(xml, {node for road in roads for node in road.nodes})
    pieces = [piece for road in roads for piece in _pieces(road, places)]
    if not pieces:
        raise BadMap("its roads come without their nodes. Export the nodes too.")
    within(MAX_PARTS, sum(piece.parts for piece in pieces), "points and tags of roads")
    # Ids are given anew: editors save negative ones, and a road's pieces need one each.
    used = dict.fromkeys(node for piece in pieces for node in piece.nodes)
    new_id = {node: str(number) for number, node in enumerate(used, start=1)}
    root = Element("osm", version="0.6")
    for node in used:
        SubElement(root, "node", id=new_id[node], lat=places[node][0], lon=places[node][1])
    for number, piece in enumerate(pieces, start=1):
        way = SubElement(root, "way", id=str(number))
        way.extend([Element("nd", ref=new_id[node]) for node in piece.nodes])
        way.extend([Element("tag", k=key, v=value) for key, value in piece.tags.items()])
    return tostring(root, encoding="utf-8")


def _roads(xml: bytes) -> list[Road]:
    check_brackets(xml)
    if is_plain(xml):
        _check_likely_roads(xml)
    if roads := _read_roads(xml):
        return roads
    raise BadMap("it has no roads that cars may use.")


def _check_likely_roads(xml: bytes) -> None:
    """Read first the ways that a search finds, as a city's come after seconds' worth of nodes."""
    ways = bytearray(b"<osm>")
    end = 0
    for match in itertools.islice(_ROAD_TAG.finditer(xml), 2 * MAX_ROADS):
        start = xml.rfind(b"<way", end, match.start())
        end = max(end, match.end())
        if start >= 0 and (close := xml.find(b"</way>", start, start + CHUNK)) > match.start():
            end = close + len(b"</way>")
            ways += xml[start:end]
        if len(ways) > 40 * MAX_PARTS:  # bytes enough to pass that limit
            break
    within(MAX_PARTS, ways.count(b"<nd") + ways.count(b"<tag"), "points and tags of roads")
    with suppress(DamagedXml):  # another encoding, say: the whole file's walk will judge
        _read_roads(bytes(ways + b"</osm>"))


def _read_roads(xml: bytes) -> list[Road]:
    roads = {}
    parts = 0
    for element in top_level_elements(xml):
        if element.tag == "way" and _is_current(element) and (road := _road(element)):
            roads[element.get("id")] = road
            parts += road.parts
            within(MAX_ROADS, len(roads), "roads")
            within(MAX_PARTS, parts, "points and tags of roads")
        elif element.tag == "remark" and "error" in (element.text or ""):
            # Overpass has sent its 200 by the time a query fails, so it ends the data with this.
            raise BadMap(f"the server stopped part way: {one_line(element.text or '')}")
    return list(roads.values())


def _road(way: Element) -> Road | None:
    tags = {
        tag.get("k", "")[:LONGEST_TAG]: tag.get("v", "")[:LONGEST_TAG] for tag in way.findall("tag")
    }
    if tags.get("highway") not in ROAD_CLASSES or tags.get("area") == "yes":
        return None
    return Road([node.get("ref", "") for node in way.findall("nd")], tags)


def _places(xml: bytes, wanted: set[str]) -> Places:
    """Return where the `wanted` nodes lie. Most of an export's nodes belong to no road."""
    return {
        node.attrib["id"]: (node.attrib["lat"], node.attrib["lon"])
        for node in top_level_elements(xml)
        if node.tag == "node" and node.get("id") in wanted
        if node.attrib.keys() >= {"lat", "lon"} and _is_current(node)
    }


def _is_current(element: Element) -> bool:
    return element.get("action") != "delete" and element.get("visible") != "false"


def _pieces(road: Road, places: Places) -> list[Road]:
    """Return the stretches of a road whose nodes are known, as a bridge would invent a street."""
    runs = [list(run) for known, run in itertools.groupby(road.nodes, places.__contains__) if known]
    return [Road(run, road.tags) for run in runs if len(run) > 1]


def one_line(text: str) -> str:
    """Return a server's words, made safe and short enough for a terminal."""
    return " ".join("".join(c if c.isprintable() else " " for c in text[:2000]).split())[:300]
