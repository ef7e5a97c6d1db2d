"""Reading a map's XML: what kind of file it is, and the roads in an OpenStreetMap export."""

import io
import itertools
from collections.abc import Iterator
from xml.etree.ElementTree import Element, ParseError, SubElement, iterparse, tostring

MAX_ROADS = 5000  # SUMO loads the whole network at every reset

_LINKED = ("motorway", "trunk", "primary", "secondary", "tertiary")
ROAD_CLASSES = (
    *_LINKED,
    *(f"{road}_link" for road in _LINKED),
    "unclassified",
    "residential",
    "living_street",
)


class BadMap(ValueError):
    """Why a map cannot be used. The caller knows its name, and adds it."""


def is_sumo_network(xml: bytes) -> bool:
    """True for a SUMO network and False for an OpenStreetMap export. Nothing else passes."""
    if not xml or xml.isspace():
        raise BadMap("the file is empty.")
    if any(mark in xml[:1000].lower() for mark in (b"<!doctype html", b"<html")):
        raise BadMap("this is an HTML page, probably a server's error message, and not a map.")
    try:
        _, root = next(iterparse(io.BytesIO(xml), events=["start"]))
    except (ParseError, LookupError, ValueError) as error:
        raise BadMap(f"this is not XML ({error}). Export the map as OSM XML.") from error
    if root.tag not in ("osm", "net"):
        raise BadMap(f"its XML starts with <{root.tag}>, where a map has <osm> or <net>.")
    return root.tag == "net"


def top_level_elements(xml: bytes) -> Iterator[Element]:
    """The root's children, one at a time, so that a large export takes little memory."""
    open_elements: list[Element] = []
    try:
        for event, element in iterparse(io.BytesIO(xml), events=["start", "end"]):
            if event == "start":
                open_elements.append(element)
                continue
            open_elements.pop()
            if len(open_elements) == 1:
                yield element
                open_elements[0].clear()
    except ParseError as error:
        raise BadMap(f"the XML is cut short or damaged ({error}).") from error


def roads_only(xml: bytes) -> bytes:
    """An export reduced to the roads that cars use, without traffic lights or relations."""
    places, roads = _read(xml)
    pieces = [(road, piece) for road in roads for piece in _pieces(road, places)]
    if not pieces:
        raise BadMap(
            "its roads come without their nodes. Export the nodes too."
            if roads
            else "it has no roads that cars may use."
        )
    # Ids are given anew: editors save negative ones, and a road's pieces need one each.
    used = dict.fromkeys(node for _, piece in pieces for node in piece)
    new_id = {node: str(number) for number, node in enumerate(used, start=1)}
    root = Element("osm", version="0.6")
    for node in used:
        SubElement(root, "node", id=new_id[node], lat=places[node][0], lon=places[node][1])
    for number, (road, piece) in enumerate(pieces, start=1):
        way = SubElement(root, "way", id=str(number))
        way.extend([Element("nd", ref=new_id[node]) for node in piece])
        way.extend(road.findall("tag"))
    return tostring(root, encoding="utf-8")


def check_road_count(count: int) -> None:
    if count > MAX_ROADS:
        raise BadMap(f"it is past the limit of {MAX_ROADS:,} roads. Use a smaller area.")


def _read(xml: bytes) -> tuple[dict[str, tuple[str, str]], list[Element]]:
    """Each node's latitude and longitude, and the ways that are roads."""
    places, roads = {}, {}
    for element in top_level_elements(xml):
        about = element.attrib
        if about.get("action") == "delete" or about.get("visible") == "false":
            continue
        if element.tag == "node" and about.keys() >= {"id", "lat", "lon"}:
            places[about["id"]] = about["lat"], about["lon"]
        elif element.tag == "way" and _is_road(element):
            roads[about.get("id")] = element
            check_road_count(len(roads))
        elif element.tag == "remark" and "error" in (element.text or ""):
            # Overpass has sent its 200 by the time a query fails, so it ends the data with this.
            raise BadMap(f"the server stopped part way: {(element.text or '').strip()[:200]}")
    return places, list(roads.values())


def _is_road(way: Element) -> bool:
    tags = {tag.get("k"): tag.get("v") for tag in way.findall("tag")}
    return tags.get("highway") in ROAD_CLASSES and tags.get("area") != "yes"


def _pieces(road: Element, places: dict[str, tuple[str, str]]) -> list[list[str]]:
    """The stretches of a road whose nodes are known. Bridging a gap would invent a street."""
    nodes = [node.get("ref", "") for node in road.findall("nd")]
    runs = [list(run) for known, run in itertools.groupby(nodes, places.__contains__) if known]
    return [run for run in runs if len(run) > 1]
