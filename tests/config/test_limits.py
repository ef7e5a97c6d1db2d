"""Whatever a settings file or a table holds, it gives a result or a clear refusal."""

import json
import tomllib
from contextlib import suppress
from typing import Literal

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from fedrac import BadInput, Config
from fedrac.config import load_config
from fedrac.config.base import fields_of
from fedrac.config.sources import parse_assignments, to_table, to_toml
from fedrac.core.documents import parse_toml
from fedrac.population.table import read_table
from fedrac.runs.resolve import resolve
from fedrac.sites.invitation import read_invitation
from fedrac.study.spec import read_spec

PAST_A_LIMIT = {
    "lists": ("[" * 500 + "]" * 500, "32 levels"),
    "tables": ("{a=" * 500 + "1" + "}" * 500, "32 levels"),
    "keys": ("{" + ".".join("a" * 20_000) + "=1}", "32 levels"),
    "quoted keys": ("{" + " . ".join(['"a"'] * 500) + "=1}", "32 levels"),
    "a dotted name": ('{"' + ".".join("a" * 500) + '"=1}', "32 levels"),
    "digits": ("9" * 5000, "300 digits"),
    "hexadecimal digits": ("0x" + "f" * 5000, "300 digits"),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("limits") / "input"


@pytest.mark.parametrize("kind", PAST_A_LIMIT)
def test_toml_past_a_limit_is_refused_by_every_reader(kind, path):
    value, limit = PAST_A_LIMIT[kind]
    path.write_text(f"x = {value}")
    for read in (load_config, read_spec, read_invitation):
        with pytest.raises(BadInput, match=f"input: .*limit of {limit}"):
            read(path)
    with pytest.raises(BadInput, match=f"x: .*limit of {limit}"):
        parse_assignments([f"x={value}"])


def test_settings_from_python_have_the_same_limits():
    loop = []
    loop.append(loop)
    for overrides in ({"population.kwargs.x": loop}, {"a." * 5000: 1}, {"seed": 10**5000}):
        with pytest.raises(BadInput, match="past the limit"):
            load_config("mountain-cars", overrides)


def test_a_huge_product_of_values_is_refused():
    vary = {f"x{n}": {"values": range(10)} for n in range(5000)}
    with pytest.raises(BadInput, match=r"about 1e5000 clients\. The limit is 100,000"):
        resolve(Config(population={"vary": vary}))
    with pytest.raises(BadInput, match="limit of 10,000,000"):
        resolve(Config(population={"vary": vary, "clients": 100_000}))


@pytest.mark.parametrize(
    ("start", "piece", "times", "limit"),
    [
        ("x\n", "[", 5000, "32 levels"),
        ("x\n[", "9", 5000, "300 digits"),
        ("x\n", "1\n", 100_001, "100,000"),
        ("x\n", "1\r", 9_999_990, "100,000"),
        ("x\n", "1\n", 10_000_000, "20 MB"),
        ("x\n1", ",", 2_000_000, "1,000,000 characters"),
        ("", "x.", 40, "32 levels"),
    ],
)
def test_a_table_past_a_limit_is_refused(start, piece, times, limit, path):
    path.write_text(start + piece * times, newline="")
    with pytest.raises(BadInput, match=limit):
        read_table(path, ["x"], takes_others=True)


@given(st.text("[]{}.\"'#\\\n9", max_size=9), st.booleans())
def test_brackets_and_dots_in_text_are_not_nesting(piece, multiline):
    table = {"text": piece * 400, "list": [piece, piece]}
    comment = "# " + piece.replace("\n", "") * 400
    assert parse_toml(tomli_w.dumps(table, multiline_strings=multiline) + comment) == table


NAMES = st.sampled_from(["a", "a.b", "a.0", "", "geom", "values", "uniform", "log_uniform", "vary"])
WORDS = st.sampled_from(["", "a:b", "~nobody", "\0", "hoppers", "two-stage", "cp1251", "é" * 300])
VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.dates() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)
KEYS = st.sampled_from([*fields_of(Config), "population", "ppo", "derived"]) | st.builds(
    "population.{}.{}".format, st.sampled_from(["kwargs", "vary"]), NAMES
)


@settings(max_examples=200)
@given(KEYS, VALUES, st.dictionaries(KEYS, VALUES, max_size=1))
def test_any_settings_are_refused_or_can_be_stored(path, key, value, overrides):
    for part in reversed(key.split(".", 2)):
        value = {part: value}
    path.write_text(tomli_w.dumps(value), encoding="utf-8")
    with suppress(BadInput):
        table = to_table(resolve(load_config(path, overrides))[0])
        assert to_table(Config(**tomllib.loads(to_toml(table)))) == table


CELLS = st.sampled_from(
    ["x", "y.z", "Total", "mean", "1", "07", "1,5", "1.234", "9" * 308, "NO", "[1]", "{", '"', ""]
)
ROWS = st.lists(st.lists(CELLS | st.text(max_size=3), min_size=1, max_size=2), max_size=4)
KINDS = st.sampled_from([object, str, int, float | None, bool, list[int], Literal["x", 1], dict])


@settings(max_examples=200)
@given(ROWS, st.sampled_from(";,\t"), KINDS, st.just(b"") | st.binary(max_size=3))
def test_any_table_is_refused_or_gives_clients_to_store(path, rows, delimiter, kind, noise):
    path.write_bytes("\n".join(map(delimiter.join, [["x", "y"], *rows])).encode() + noise)
    with suppress(BadInput):
        clients = read_table(path, ["x"], True, lambda name: kind)
        assert clients and all(client.keys() == clients[0].keys() for client in clients)
        assert json.loads(json.dumps(clients, allow_nan=False)) == clients
