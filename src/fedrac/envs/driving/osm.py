"""Read a map's XML in little memory: what kind of file it is, and the roads in it.

Its limits are ones that no real export comes near.
"""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring
from xml.parsers import expat

import numpy as np

MAX_TAGS = 5_000_000
MAX_DEPTH = 16  # a map has three or four levels
MAX_CHILDREN = 100_000  # OpenStreetMap allows a way 2,000 nodes, and a relation 32,000 members
MAX_NAMES = 1000  # of elements and attributes, which the parser remembers
MAX_ELEMENT_MEGABYTES = 5
CHUNK = 2**18

_UNLIKE_A_MAP = "No export is like that: export the map again, as OSM XML."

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


class BadMap(ValueError):
    """A map that cannot be used. The caller adds its name to the message."""


class DamagedXml(BadMap):
    """A map that breaks XML's own rules."""


def within(limit: int, count: float, what: str, cure: str = "Use a smaller area.") -> None:
    if count > limit:
        raise BadMap(f"it is past the limit of {limit:,} {what}. {cure}")


def root_tag(xml: bytes) -> str:
    """Return the name of the outermost element."""
    if not xml or xml.isspace():
        raise BadMap("the file is empty.")
    if is_html(xml):
        raise BadMap("this is an HTML page, probably a server's error message, and not a map.")
    walk = _Walk()
    try:
        for _ in walk.chunks(xml):
            if walk.root:
                break
    except expat.ExpatError as error:
        if not walk.root:
            raise BadMap(f"this is not XML ({error}). Export the map as OSM XML.") from error
    return walk.root


def is_html(content: bytes) -> bool:
    return bool(re.search(rb"(?i)<!doctype html|<html", content[:1000]))


def is_plain(xml: bytes) -> bool:
    """Return whether a search of the bytes finds just the tags: no UTF-16, and no comments."""
    return b"\0" not in xml[:4] and xml.find(b"<!", max(xml.find(b"<node"), 0)) < 0


def check_brackets(xml: bytes) -> None:
    """Refuse, by counting brackets, what a walk through a large file would take seconds to meet."""
    within(MAX_TAGS, xml.count(b"<"), "XML tags")
    if not is_plain(xml):
        return
    names: dict[str, str] = {}
    for start, end in list(_odd_stretches(xml)):
        end = min(end, start + MAX_ELEMENT_MEGABYTES * 10**6 + 2 * CHUNK)
        with suppress(expat.ExpatError):  # a stretch is cut short: the whole file's walk will judge
            for _ in _Walk(names).chunks(b"<osm>" + xml[start:end]):
                pass


def _odd_stretches(xml: bytes) -> Iterator[tuple[int, int]]:
    """Yield where an element is long, or a name is unlike all before it. Refuse deep nesting."""
    codes = np.frombuffer(xml, np.uint8)
    depth = 0
    began = None
    is_new = False
    met = np.zeros((256, 256), bool)
    first_node = xml.find(b"<node")  # brackets before it may be a comment's
    for start in range(0, len(xml), CHUNK):
        chunk = codes[start : start + CHUNK + 1]
        at = np.flatnonzero((chunk[:-1] == ord("<")) | (chunk[:-1] == ord("/")))
        is_bracket = chunk[at] == ord("<")
        after = chunk[at + 1]
        opens = is_bracket & ~np.isin(after, list(b"/!?"))
        closes = after == np.where(is_bracket, ord("/"), ord(">"))
        depths = np.cumsum(np.r_[depth, opens.astype(int) - closes])
        within(MAX_DEPTH, depths.max(), "levels of nested elements", _UNLIKE_A_MAP)
        depth = depths[-1]

        # A tag's first two letters, and an attribute's last two.
        pairs = np.r_[at[opens] + 1, np.flatnonzero(chunk == ord("=")) - 2]
        letters = chunk.take(pairs, mode="clip"), chunk.take(pairs + 1, mode="clip")
        is_new |= not met[letters].all()
        met[letters] = True
        if len(tops := start + at[opens & (depths[1:] == 2) & (start + at >= first_node)]):
            began = tops[0] if began is None else began
            if is_new or tops[-1] - began > len(b"<a/>") * MAX_CHILDREN:
                yield began, start + CHUNK
            began = tops[-1]
            is_new = False
    if began is not None:
        yield began, len(xml)


def top_level_elements(xml: bytes) -> Iterator[Element]:
    """Yield the root's children, each with its text and its own children."""
    try:
        for elements in _Walk().chunks(xml):
            yield from elements
    except expat.ExpatError as error:
        raise DamagedXml(f"the XML is cut short or damaged ({error}). Export it again.") from error


class _Walk:
    """Expat, and not `iterparse`, which expands entities and builds all that it has yet to give."""

    def __init__(self, names: dict[str, str] | None = None) -> None:
        self.root = ""
        self._depth = 0
        self._element = Element("")
        self._began = 0
        self._text: list[str] = []
        self._finished: list[Element] = []
        self._parser = parser = expat.ParserCreate(intern={} if names is None else names)
        parser.buffer_text = True
        parser.StartDoctypeDeclHandler = self._doctype
        parser.StartElementHandler = self._start
        parser.EndElementHandler = self._end
        parser.CharacterDataHandler = self._text.append

    def chunks(self, xml: bytes) -> Iterator[list[Element]]:
        """Yield the top-level elements that end in each stretch of the file."""
        for start in range(0, len(xml) + CHUNK, CHUNK):  # the last is empty, and ends the file
            end = start + CHUNK
            try:
                self._parser.Parse(xml[start:end], start >= len(xml))
            except BadMap:
                raise
            except (LookupError, ValueError) as error:
                raise BadMap(f"its encoding cannot be read ({error}). Save it in UTF-8.") from error
            megabytes = (min(end, len(xml)) - self._began) / 1e6
            within(MAX_ELEMENT_MEGABYTES, megabytes, "MB in one element", _UNLIKE_A_MAP)
            children = max(map(len, [self._element, *self._finished]))
            within(MAX_CHILDREN, children, "children of one element", _UNLIKE_A_MAP)
            within(MAX_NAMES, len(self._parser.intern), "names in its XML", _UNLIKE_A_MAP)
            yield self._finished
            self._finished = []

    def _doctype(self, _name: str, _system: object, _public: object, has_declarations: int) -> None:
        if has_declarations:
            raise BadMap(
                "its DOCTYPE declares entities or defaults, which can expand without limit. "
                + _UNLIKE_A_MAP
            )

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._depth == 2:
            self._element, self._began = Element(tag, attributes), self._parser.CurrentByteIndex
            self._text.clear()
        elif self._depth == 3:
            self._element.append(Element(tag, attributes))
        else:
            self.root = self.root or tag
            within(MAX_DEPTH, self._depth, "levels of nested elements", _UNLIKE_A_MAP)

    def _end(self, _tag: str) -> None:
        self._depth -= 1
        if self._depth == 1:
            self._element.text = "".join(self._text)
            self._finished.append(self._element)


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
