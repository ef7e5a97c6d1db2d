import gzip
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrac.core.errors import BadInput
from fedrac.envs.driving import Driving, maps, network, osm
from fedrac.envs.driving.maps import find_maps
from fedrac.envs.driving.network import largest_circuit, load_network
from fedrac.envs.driving.osm import BadMap


def saved(folder, content, name="map.osm"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def with_extra(xml, elements):
    return xml.replace("</osm>", f"{elements}</osm>")


def test_a_folders_maps_are_found_in_any_case_and_script(tmp_path):
    names = ["B.OSM.GZ", "a.osm", "c.Net.Xml", "中環.osm"]
    for name in [*names, "._a.osm", "notes.txt", "a.osm.bak"]:
        (tmp_path / name).touch()
    assert [path.name for path in find_maps(tmp_path)] == names


OTHER_FORMATS = {
    "a.osm.bz2": "Unpack it",
    "a.zip": "Unpack it",
    "a.OSM.PBF": "osmium cat",
    "export.geojson": "as OSM XML",
    "a.osm.txt": "end its name in .osm",
    "a.osm (1)": "end its name in .osm",
    "map": "end its name in .osm",
    "kowloon/a.osm": "Move its maps up",
}


@pytest.mark.parametrize(("name", "cure"), OTHER_FORMATS.items())
def test_a_file_that_is_not_read_is_named_with_its_cure(name, cure, tmp_path, caplog):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    saved(tmp_path, "?", name)
    saved(tmp_path, "?", "README.md")
    named = f"{re.escape(name.split('/')[0])} is not read.*{cure}"
    with pytest.raises(BadInput, match=named):
        find_maps(tmp_path)
    usable = saved(tmp_path, "?")
    assert find_maps(tmp_path) == find_maps(tmp_path) == [usable]
    [warning] = caplog.messages
    assert re.search(named, warning)


def test_another_format_that_is_asked_for_by_name_gets_its_cure(tmp_path):
    with pytest.raises(BadInput, match=r"a\.osm\.pbf: .*osmium cat"):
        Driving(saved(tmp_path, b"\0\0\0\r\n\tOSMHeader", "a.osm.pbf"))


def test_with_no_maps_the_message_names_the_command(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDRAC_CACHE", str(tmp_path))
    for folder in (None, tmp_path, tmp_path / "absent"):
        with pytest.raises(BadInput, match="fedrac maps fetch"):
            find_maps(folder)


def test_listing_maps_imports_nothing_heavy():
    code = "import sys, fedrac.envs.driving.maps; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"libsumo", "jax", "matplotlib"} & set(modules)


def test_only_the_largest_circuit_is_kept():
    turns = {"in": ["a"], "a": ["b"], "b": ["c", "x"], "c": ["a"], "x": ["y"], "y": ["x"]}
    assert largest_circuit(turns) == {"a": ["b"], "b": ["c"], "c": ["a"]}


CLUTTER = """<node id="90" lat="1.0015" lon="3.0015"><tag k="amenity" v="cafe"/></node>
<way id="90"><nd ref="11"/><nd ref="90"/><nd ref="22"/><tag k="highway" v="footway"/></way>
<way id="91"><nd ref="11"/><nd ref="90"/><nd ref="12"/><nd ref="11"/><tag k="building" v="a"/></way>
<way id="92" action="delete"><nd ref="11"/><nd ref="22"/><tag k="highway" v="primary"/></way>
<relation id="1"><member type="way" ref="404" role="outer"/></relation>"""
LEAVES_THE_BOX = """<way id="90"><nd ref="11"/><nd ref="404"/><nd ref="33"/>
<tag k="highway" v="primary"/></way>"""

SAME_TOWN = {
    "旺角, 1 (copy).OSM.GZ": lambda xml: gzip.compress(xml.encode()),
    "unpacked.osm.gz": lambda xml: xml,
    "windows.osm": lambda xml: xml.replace("UTF-8", "UTF-16").encode("utf-16"),
    "cluttered.osm": lambda xml: with_extra(xml, CLUTTER),
    "cut.osm": lambda xml: with_extra(xml, LEAVES_THE_BOX),
    "edited.osm": lambda xml: re.sub(r'(id|ref)="', r'\1="-', xml),
}


@pytest.mark.parametrize("name", SAME_TOWN)
def test_other_forms_of_an_export_give_the_same_streets(name, town, town_xml, tmp_path):
    path = saved(tmp_path, SAME_TOWN[name](town_xml), name)
    assert load_network(path, "left").lanes == load_network(town, "left").lanes


@pytest.mark.parametrize(("side", "westmost_heads_north"), [("left", True), ("right", False)])
def test_cars_keep_to_their_side_and_a_ready_network_to_its_own(
    side, westmost_heads_north, town, tmp_path
):
    converted = load_network(town, side)
    ready = saved(tmp_path, converted.file.read_bytes(), "town.net.xml")
    for lanes in (converted.lanes, load_network(ready, "left").lanes):
        ends = [lane[-2:] for lane in lanes if abs(lane[-1][0] - lane[-2][0]) < 1]
        start, end = min(ends)
        assert (end[1] > start[1]) == westmost_heads_north
    with Driving(ready) as env:
        env.reset(seed=0)
        assert env.step([1.0])[0][0] == 0.5


ONE_WAY_OUT = """<osm><node id="1" lat="1" lon="3"/><node id="2" lat="1.01" lon="3"/>
<way id="1"><nd ref="1"/><nd ref="2"/><tag k="highway" v="motorway"/></way></osm>"""

# A thousand pieces, each of which would get every tag.
SHATTERED = "<way>{}{}<tag k='highway' v='trunk'/></way>".format(
    "<nd ref='11'/><nd ref='12'/><nd ref='404'/>" * 1000,
    "".join(f"<tag k='{n}' v=''/>" for n in range(500)),
)

BAD_MAPS = {
    "is empty": lambda xml: "",
    "XML is cut short": lambda xml: xml[:-200],
    "gzip data is cut short": lambda xml: gzip.compress(xml.encode())[:-20],
    "HTML page": lambda xml: "<!DOCTYPE html><html><body>504<br></body></html>",
    "not XML": lambda xml: '{"elements": []}',
    "starts with <gpx>": lambda xml: "<gpx/>",
    "no roads": lambda xml: xml.replace("residential", "footway"),
    "no roads that": lambda xml: "<net/>",
    "without their nodes": lambda xml: re.sub("<node.*", "", xml),
    "no circuit": lambda xml: ONE_WAY_OUT,
    "netconvert cannot use it": lambda xml: '<net><edge id="a" from="b" to="c"/></net>',
    "timed out": lambda xml: with_extra(xml, "<remark>runtime error: Query timed out</remark>"),
    "limit of 5,000 roads": lambda xml: with_extra(
        xml,
        "".join(f'<way id="-{n}"><tag k="highway" v="trunk"/></way>' for n in range(osm.MAX_ROADS)),
    ),
    "limit of 16 levels": lambda xml: with_extra(xml, "<a>" * 16 + "</a>" * 16),
    "limit of 16 levels of": lambda xml: with_extra(xml, "<!---->" + "<a>" * 10**6),
    "declares entities": lambda xml: '<!DOCTYPE osm [<!ENTITY a "b">]><osm>&a;</osm>',
    "limit of 5,000,000 XML tags": lambda xml: with_extra(xml, "<a/>" * 5_000_000),
    "limit of 100,000 children": lambda xml: with_extra(xml, f"<a>{'<b/>' * 200_000}</a>"),
    "limit of 5 MB in one": lambda xml: with_extra(xml, f'<a b="{"c" * 6_000_000}"/>'),
    "limit of 1,000 names": lambda xml: with_extra(xml, "".join(f"<a{n}/>" for n in range(1000))),
    "limit of 500,000 points and tags": lambda xml: with_extra(xml, SHATTERED),
    "encoding cannot be read": lambda xml: xml.replace("UTF-8", "Big5"),
    "limit of 100 MB": lambda xml: gzip.compress(bytes(10**6)) * (maps.MAX_MEGABYTES + 1),
}


@pytest.mark.parametrize("cause", BAD_MAPS)
def test_a_bad_map_gets_its_name_and_the_cause(cause, town_xml, tmp_path):
    with pytest.raises(BadInput, match=rf"broken\.osm: .*{cause}"):
        Driving(saved(tmp_path, BAD_MAPS[cause](town_xml), "broken.osm"))


@pytest.mark.parametrize(
    ("cause", "extra"),
    [
        ("children", f"<node>{'<n/>' * 100_001}</node>"),
        ("MB in one", f'<node id="{"1" * 6_000_000}"/>'),
        ("names", "".join(f"<a{n}/>" for n in range(1000))),
        ("names", "".join(f'<node a{n}=""/>' for n in range(1000))),
        (None, f"<node>{'<n/>' * 100_000}</node>"),
    ],
    ids=["children", "size", "tags", "attributes", "within"],
)
def test_a_limit_deep_in_a_file_is_met_without_parsing_all_before_it(cause, extra):
    nodes = '<node id="1"><n/></node>' * 30_000
    xml = f"<osm>{nodes}&unparsable;{nodes}{extra}{nodes}</osm>".encode()
    with pytest.raises(BadMap, match=cause or "damaged"):
        osm.check_map(xml)


def test_a_bracket_in_the_opening_comment_does_not_make_the_map_one_element(town_xml):
    xml = with_extra(town_xml, "<node/>" * 100_001).replace("<osm", "<!-- by <me> --><osm")
    assert osm.roads_only(xml.encode()).count(b"<way") == 6


def test_roads_that_are_deleted_or_commented_out_do_not_count(town_xml):
    ways = [f'<way id="-{n}"><tag k="highway" v="trunk"/></way>' for n in range(osm.MAX_ROADS)]
    deleted = "".join(ways).replace("<way", '<way action="delete"')
    for extra in (deleted, f"<!-- {''.join(ways)} -->"):
        assert osm.roads_only(with_extra(town_xml, extra).encode()).count(b"<way") == 6


@given(st.data())
def test_a_damaged_export_gives_roads_or_a_refusal(town_xml, data):
    xml = town_xml.encode()
    start, length = data.draw(st.integers(0, len(xml))), data.draw(st.integers(0, 60))
    damaged = xml[:start] + data.draw(st.binary(max_size=4)) + xml[start + length :]
    with suppress(BadMap):
        osm.check_map(damaged)
        assert 1 <= osm.roads_only(damaged).count(b"<way") <= 7


DAMAGE = {
    "emptied": lambda xml: b"",
    "cut": lambda xml: xml[: len(xml) // 2],
    "still valid XML": lambda xml: xml.replace(b'length="1', b'length="7'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_network_in_the_cache_is_made_again(damage, town, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDRAC_CACHE", str(tmp_path))
    whole = load_network(town, "left")
    damaged = DAMAGE[damage](whole.file.read_bytes())
    assert damaged != whole.file.read_bytes()
    whole.file.write_bytes(damaged)
    assert load_network(town, "left").lengths == whole.lengths
    assert whole.file.read_bytes() != damaged


def test_a_missing_map_is_named(tmp_path):
    with pytest.raises(BadInput, match=r"absent\.osm: .*No such file"):
        Driving(tmp_path / "absent.osm")


def test_racing_copies_of_a_map_are_converted_once(town_xml, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDRAC_CACHE", str(tmp_path / "緩存 cache"))
    conversions, convert = [], network._convert
    monkeypatch.setattr(network, "_convert", lambda *a: conversions.append(a) or convert(*a))
    copies = [saved(tmp_path, town_xml, f"{n}.osm") for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        files = {pool.submit(load_network, copy, "left") for copy in copies}
    assert len({future.result().file for future in files}) == len(conversions) == 1
    with Driving(copies[0]) as env:
        assert env.reset(seed=0)[0][0] == 0


def test_an_edited_map_is_converted_again(town, wake, tmp_path):
    path = saved(tmp_path, town.read_bytes())
    assert load_network(path, "left").file == load_network(town, "left").file
    saved(tmp_path, wake.read_bytes())
    assert load_network(path, "left").file == load_network(wake, "left").file


@pytest.mark.parametrize("cache", ["a,b", "file/below"])
def test_an_unusable_cache_names_the_cure(cache, town, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEDRAC_CACHE", str(tmp_path / cache))
    with pytest.raises(BadInput, match="Set FEDRAC_CACHE"):
        Driving(town)
