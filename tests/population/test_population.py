import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrac import BadInput, Config
from fedrac.population.draw import draw_clients
from fedrac.population.table import read_table

FLEET = [{"site": "Zürich", "mass": 1.5, "cells": 2}, {"site": "Köln", "mass": 2.0, "cells": 3}]
CLEAN = "site,mass,cells\nZürich,1.5,2\nKöln,2,3\n"


def drawn(seed=0, **population):
    return draw_clients(Config(seed=seed, population=population))


def test_clients_depend_on_the_populations_seed_alone():
    vary = {"g": {"uniform": [6, 14]}}
    five = drawn(clients=5, vary=vary)
    assert five == drawn(seed=1, clients=5, vary=vary) == drawn(clients=50, vary=vary)[:5]
    assert five != draw_clients(Config(population={"clients": 5, "vary": vary, "seed": 1}))
    assert all(6 <= client["g"] <= 14 for client in five)


def test_log_uniform_spreads_over_orders_of_magnitude():
    clients = drawn(clients=2000, vary={"k": {"log_uniform": [0.01, 100]}})
    assert np.median([client["k"] for client in clients]) == pytest.approx(1, rel=0.3)


def test_values_give_every_combination_or_take_turns():
    vary = {"a": {"values": [1, 2]}, "b": {"values": ["x", "y"]}}
    assert [(c["a"], c["b"]) for c in drawn(vary=vary)] == [(1, "x"), (1, "y"), (2, "x"), (2, "y")]
    assert drawn(clients=2, vary=vary) == [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "fleet.csv"

    def read(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, ["site", "mass", "cells"], takes_others=False)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("1.5", '"1,5"'),
        "sep=;\nsite;mass;cells\nZürich;1,5;2\nKöln;2;3",
        "Our fleet, in spring;;\n;;\nsite;mass;cells\nZürich;1,500;2\n;;\nKöln;2,0;3\n\n",
        ", Site , MASS ,Cells,\n, Zürich , 1.5 , 2,\n,Köln,2 ,3,\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, content):
    assert repr(read(content)) == repr(FLEET)


def test_a_robots_table_finds_its_header(read):
    assert read("Robot fleet\nGeom.Leg.Size\n0,04\n") == [{"geom.Leg.size": 0.04}]


def test_booleans_in_the_spreadsheets_language_and_a_row_that_starts_with_a_hash(read):
    assert read("site;cells\n# 1;WAHR\nb;FALSCH\n") == [
        {"site": "# 1", "cells": True},
        {"site": "b", "cells": False},
    ]


def test_one_column_with_decimal_commas(read):
    assert read("Fleet\nmass\n9,8\n10\n") == [{"mass": 9.8}, {"mass": 10}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('mass,cells\n"1,234",2\n', "row 2, column 'mass'.*fraction or thousands"),
        ("mass;cells\n1.234;2\n", "row 2, column 'mass'.*fraction or thousands"),
        ("mass;cells\n1,5;2\n2.5;2\n", "row 3, column 'mass'.*decimal mark"),
        ("mass,cells\n1,2\n\n,3\n", "row 4, column 'mass'.*no value"),
        ("mass,cells\n1,2\nheavy,3\n", "row 3, column 'mass'"),
        ("mass,cells\n1 kg,2\n", "row 2, column 'mass'.*unit"),
        ("mass,cells\n20 °C,2\n", "row 2, column 'mass'.*unit"),
        ('mass,site\n1,"x\n2,y\n', "row 2 is never closed"),
        ("mass,cells\nNaN,2\n", "row 2, column 'mass'"),
        ("mass,cells\n1e999,2\n", "row 2, column 'mass'.*finite"),
        ("mass,cells\n1,5,2\n", "row 2, column '3'.*no header"),
        ("mass,Mass\n1,2\n", "row 1, column 'Mass'.*twice"),
        ("mas,cells\n1,2\n", "row 1, column 'mas'.*Did you mean 'mass'"),
        ("mass,cells\n", "0 clients"),
        ("1,2\n3,4\n", "no row names"),
        (b"PK\x03\x04\x00\x00", "not a text file"),
    ],
)
def test_what_is_unclear_is_refused_with_its_place(read, content, message):
    with pytest.raises(BadInput, match=f"fleet.csv.*{message}"):
        read(content)


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=6), st.sampled_from([",.", ";,", "\t."]))
def test_any_numbers_survive_a_spreadsheet(read, masses, style):
    text = io.StringIO()
    rows = [[repr(mass).replace(".", style[1]), 1] for mass in masses]
    csv.writer(text, delimiter=style[0]).writerows([["mass", "cells"], *rows])
    assert [client["mass"] for client in read(text.getvalue())] == masses


@pytest.mark.parametrize(("clients", "expected"), [(5, [-1, 0, 1, 2, 3]), (1, [1])])
def test_evenly_spaced_clients_span_their_range(clients, expected):
    population = {"clients": clients, "vary": {"shift": {"evenly_spaced": [-1, 3]}}}
    assert [client["shift"] for client in draw_clients(Config(population=population))] == expected
