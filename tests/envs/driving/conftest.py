"""Small generated maps, as OpenStreetMap XML."""

import itertools
import math

import pytest

METRES_PER_DEGREE = 111_000  # near enough, at the equator


def osm(places, roads):
    """Nodes at (east, north) in metres, and roads as (node ids, tags)."""
    lines = ['<?xml version="1.0" encoding="UTF-8"?>', '<osm version="0.6">']
    for node, (east, north) in places.items():
        lat, lon = 1 + north / METRES_PER_DEGREE, 3 + east / METRES_PER_DEGREE
        lines.append(f'<node id="{node}" lat="{lat:.7f}" lon="{lon:.7f}"/>')
    for number, (nodes, tags) in enumerate(roads, start=1):
        refs = "".join(f'<nd ref="{node}"/>' for node in nodes)
        labels = "".join(f'<tag k="{key}" v="{value}"/>' for key, value in tags.items())
        lines.append(f'<way id="{number}">{refs}{labels}</way>')
    return "\n".join([*lines, "</osm>"])


@pytest.fixture(scope="session")
def town_xml():
    """Three two-way streets each way, 120 m apart. Node 23 is in column 2 and row 3."""
    lines = (1, 2, 3)
    places = {10 * x + y: (120 * x, 120 * y) for x, y in itertools.product(lines, lines)}
    streets = [[10 * x + y for x in lines] for y in lines]
    streets += [[10 * x + y for y in lines] for x in lines]
    tags = {"highway": "residential", "name": "皇后大道"}
    return osm(places, [(nodes, tags) for nodes in streets])


@pytest.fixture(scope="session")
def town(town_xml, tmp_path_factory):
    path = tmp_path_factory.mktemp("maps") / "town.osm"
    path.write_text(town_xml, encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def wake(tmp_path_factory):
    """One lane, one way, 500 m round: nothing slows a car but the car ahead."""
    radius = 500 / math.tau
    angles = {n: math.tau * n / 60 for n in range(1, 61)}
    places = {n: (radius * math.cos(a), radius * math.sin(a)) for n, a in angles.items()}
    tags = {"highway": "primary", "oneway": "yes", "lanes": 1, "maxspeed": 60}
    halves = [range(1, 32), [*range(31, 61), 1]]
    path = tmp_path_factory.mktemp("maps") / "wake.osm"
    path.write_text(osm(places, [(half, tags) for half in halves]), encoding="utf-8")
    return path
