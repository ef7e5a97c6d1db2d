"""Walking a map's XML in little memory, within limits that no real export comes near."""

import re
from collections.abc import Iterator
from contextlib import suppress
from xml.etree.ElementTree import Element
from xml.parsers import expat

import numpy as np

MAX_TAGS = 5_000_000
MAX_DEPTH = 16  # a map has three or four levels
MAX_CHILDREN = 100_000  # OpenStreetMap allows a way 2,000 nodes, and a relation 32,000 members
MAX_NAMES = 1000  # of elements and attributes, which the parser remembers
MAX_ELEMENT_MEGABYTES = 5
CHUNK = 2**18

_UNLIKE_A_MAP = "No export is like that: export the map again, as OSM XML."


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
