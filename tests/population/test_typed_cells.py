import logging
from dataclasses import dataclass
from enum import Enum
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Optional, TypedDict

import gymnasium as gym
import numpy as np
import numpy.typing
import pytest
from pydantic import BaseModel, Field

from fedrac import BadInput, Config
from fedrac.population.draw import draw_clients

if TYPE_CHECKING:
    from decimal import Context


class Fuel(Enum):
    NONE = "NO"
    DIESEL = "2"


def untyped(**arguments): ...


def taking(annotation):
    def make(x: annotation, power=1.0): ...

    return make


@pytest.fixture
def clients(tmp_path):
    def read(content, env=untyped, **population):
        path = tmp_path / "fleet.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return draw_clients(Config(population={"env": env, "table": path} | population))

    return read


def column(clients, env, cells, **population):
    rows = "".join(f"{cell};1,5\n" for cell in cells)
    return [client["x"] for client in clients(f"x;power\n{rows}", env, **population)]


TEXTS = ["0042", "2.10", "NO", "NA", "3 kg", "[1", "1.234", "#FF0000"]


@pytest.mark.parametrize(
    ("annotation", "cells", "values"),
    [
        (str, TEXTS, TEXTS),
        ("str", TEXTS, TEXTS),
        (Optional[str], ["7", "", "null"], ["7", None, "null"]),  # noqa: UP045
        (str | Path, ["2024", "./a"], ["2024", "./a"]),
        (Literal["NO", "1"], ["NO", "1"], ["NO", "1"]),
        (Literal[1, 2], ["1", "2"], [1, 2]),
        (Fuel, ["NO", "2"], ["NO", "2"]),
        (bool, ["NO", "WAHR", "0", "1"], [False, True, False, True]),
        (int, ["007", "3,0", "1.000"], [7, 3, 1000]),
        (float, ["2", "02,5"], [2.0, 2.5]),
        (float | None, ["2,5", "", "None"], [2.5, None, None]),
        (float | Literal["auto"], ["2,5", "auto"], [2.5, "auto"]),
        (int | str, ["12", "012", "a"], [12, "012", "a"]),
        (tuple[float, float], ["[1, 2.5]"], [[1, 2.5]]),
        (dict[str, int], ['{"a": 1}'], [{"a": 1}]),
        (np.ndarray, ["[1, 2]"], [[1, 2]]),
        (str | np.ndarray | None, ["2.10", "NO", "[1]", ""], ["2.10", "NO", [1], None]),
        (np.typing.ArrayLike, ["2,5"], [2.5]),
        (complex, ["2,5"], [2.5]),
        ("Context", ["2,5"], [2.5]),
        (Any, ["0042", "42", "A7"], ["0042", "42", "A7"]),
        (Any, ["0", "0,5", "10"], [0.0, 0.5, 10.0]),
    ],
)
def test_the_annotation_types_the_cells(clients, annotation, cells, values):
    assert repr(column(clients, taking(annotation), cells)) == repr(values)


@pytest.mark.parametrize(
    ("annotation", "cells", "values", "rule"),
    [
        (int, ["2", "2,5"], [2, 2.5], "integer"),
        (Literal[1, 3], ["1", "33"], [1, 33], "1 or 3"),
        (tuple[float], ["[1]", "[1, 2]"], [[1], [1, 2]], "at most 1"),
        (Annotated[float, Field(gt=0)], ["1", "-1"], [1.0, -1], "greater than 0"),
    ],
)
def test_a_misfit_is_refused_unless_allowed(clients, annotation, cells, values, rule):
    with pytest.raises(BadInput, match=f"row 3, column 'x'.*{rule}.*argument-type"):
        column(clients, taking(annotation), cells)
    allowed = column(clients, taking(annotation), cells, allow=["argument-type"])
    assert repr(allowed) == repr(values)


def test_a_text_default_means_text(clients):
    def boiler(firmware="", country="DE", gain="auto", loose: int = 0.5): ...

    rows = clients("firmware,country,gain,loose\n2.1,NO,3,1.5\n2.10,NO,4,2.5\n", boiler)
    assert rows[1] == {"firmware": "2.10", "country": "NO", "gain": 4, "loose": 2.5}


@pytest.mark.parametrize(
    ("annotation", "cell", "message"),
    [
        (float, "heavy", "number"),
        (float, "2.5", "decimal mark"),
        (float, "+inf", "finite"),
        (float, "", "no value"),
        (str, "", "no value"),
        (str, "#REF!", "no value"),
        (Literal["weak", "strong"], "Weak", "'weak' or 'strong'"),
        (list[int], "[1e999]", "finite"),
    ],
)
def test_a_cell_that_does_not_fit_is_refused_with_its_place(clients, annotation, cell, message):
    with pytest.raises(BadInput, match=f"row 2, column 'x'.*{message}"):
        clients(f"power;x\n1,5;{cell}\n", taking(annotation))


class Meter:
    def __init__(self, x: "str" = "", power: "Context | None" = None): ...

    def __call__(self, x: str, power): ...


class SmartMeter(Meter):
    def __init__(self, power=1.0, **others): ...


class Model(BaseModel):
    x: str
    power: float


@dataclass
class Record:
    x: "str"
    power: float


@pytest.mark.parametrize(
    "env",
    [
        *(Meter, SmartMeter, Record, Model, Meter(), "Meter-v0"),
        *(partial(Meter, power=2), wraps(taking(str))(lambda **given: None)),
    ],
)
def test_annotations_are_found_however_the_environment_is_made(clients, env, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Meter-v0", f"{__name__}:Meter")
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert column(clients, env, ["2.10", "NO"]) == ["2.10", "NO"]


def test_a_dotted_column_is_typed_by_its_part(clients):
    class Motor(TypedDict):
        firmware: str
        poles: float

    def drive(motor: Motor | None = None): ...

    rows = clients("Motor.firmware,motor.poles\n2.10,4\n", drive)
    assert repr(rows) == repr([{"motor.firmware": "2.10", "motor.poles": 4.0}])


@pytest.mark.parametrize(
    ("content", "row"),
    [
        ("city,power\nLeeds,3.0\nYork,3.5\nTotal,6.5\n", 4),
        ("city,power\nLeeds,3.0\nYork,3.5\n\nAverage:,3.3\n", 5),
        ("city;power;age\nLeeds;3,1;4\nYork;3,5;7\nSumme;6,6;\n", 4),
        ("city,power\nGRAND TOTAL,7\nLeeds,3\nYork,4\n", 2),
        ("city,power\nLeeds,3\nYork,4\nNorth total,7\nBath,2\nSouth total,2\n", 4),
        ("power,age\n3,1\n4,2\nSum,3\n", 4),
        ("city,power\nLeeds,3\nYork,4\nTotal,6\n", 4),  # out of date
        ("city,power\nLeeds,3\nTOTAL,20\nYork,4\n", 3),  # and then sorted
        ("city,power\nLeeds,3\nYork,4\nAverage,9\n", 4),
        (",power\n0,3\n1,4\nTotal,7\n", 4),  # as pandas adds one
    ],
)
def test_a_row_of_totals_is_refused_by_its_number(clients, content, row):
    with pytest.raises(BadInput, match=f"row {row}, .*summary of the other rows"):
        clients(content)


@pytest.mark.parametrize(
    "content",
    [
        "driver,speed\nCautious,1\nAverage,2\nBold,3\n",
        "reduction,gain\nmax,2\nsum,2\nmean,3\n",
        "city,power\nLeeds,3\nYork,4\nSumatra,7\n",
        "cost,power\ntotal,3\ntotal,4\npeak,9\n",
    ],
)
def test_a_client_may_have_such_a_name(clients, content):
    assert len(clients(content)) == 3


def test_a_client_may_be_called_total_if_the_user_says_so(clients):
    table = "x,power\nShell,4\nEsso,8\nTotal,6\n"
    assert len(clients(table, allow=["total-row"])) == 3
    assert len(clients(table, taking(Literal["Shell", "Esso", "Total"]))) == 3


@pytest.mark.parametrize(
    "content",
    [
        ",x\n0,0.1\n1,-0.2\n2,0.3\n",  # pandas
        ",x\nOslo,0.1\nBath,-0.2\nYork,0.3\n",
        ",,x\n0,0,0.1\n0,1,-0.2\n1,0,0.3\n",
        ",Unnamed: 0,x\n0,4,0.1\n1,7,-0.2\n2,9,0.3\n",  # read back, and saved again
        '"","x"\n"1",0.1\n"2",-0.2\n"3",0.3\n',  # R's write.csv
        '"";"x"\n"1";0,1\n"2";-0,2\n"3";0,3\n',  # write.csv2
        '"x"\n"1",0.1\n"2",-0.2\n"3",0.3\n',  # write.table
    ],
)
@pytest.mark.parametrize("env", [untyped, taking(float)])
def test_row_labels_are_no_arguments(clients, content, env):
    assert clients(content, env) == [{"x": 0.1}, {"x": -0.2}, {"x": 0.3}]


@pytest.mark.parametrize(
    "content",
    [",x\n0.5,1\n0.7,2\n", ",x\ngas,1\ngas,2\n", ",x\n0,1\n,1\n", 'x,power\n"a",1,5\n'],
)
def test_values_that_lack_their_header_are_not_taken_for_row_labels(clients, content):
    with pytest.raises(BadInput, match="Name the column"):
        clients(content)


def test_a_guessed_encoding_is_named_and_a_stated_one_is_used(clients, caplog):
    table = "city;power\nТверь;3\n".encode("cp1251")
    assert clients(table, table_encoding="cp1251") == [{"city": "Тверь", "power": 3}]
    for sure in (b"BMI\n20\n", "ID3\né\n".encode(), "city\né\n".encode("utf-16")):
        assert len(clients(sure)) == 1
    assert not caplog.records
    with pytest.raises(BadInput, match=r"not UTF-8.*table_encoding"):
        clients(table)
    assert clients("city\nKöln\n".encode("cp1252")) == [{"city": "Köln"}]
    [(_, level, line)] = caplog.record_tuples
    assert level == logging.WARNING and "Windows-1252" in line and "table_encoding" in line


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("utf-8", "not text in utf-8"), ("cp9", "unknown"), ("hex", "unknown")],
)
def test_a_wrong_encoding_is_refused(clients, encoding, message):
    with pytest.raises(BadInput, match=message):
        clients("city\nKöln\n".encode("cp1252"), table_encoding=encoding)
