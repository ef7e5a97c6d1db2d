"""A run keeps its clients, and says so when an evaluation meets them again."""

import json
import shutil
import tomllib

import pytest
from helpers import TESTS, resume_here, small, train_here

from fedrac import BadInput
from fedrac.config.sources import build_config, to_toml
from fedrac.runs.resolve import reopen, resolve
from fedrac.runs.trained import open_trained
from fedrac.store.folder import RunFolder

SHIFTS = [{"shift": -1.0}, {"shift": 0.0}, {"shift": 1.0}]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("clients")
    (home / "fleet.csv").write_text("shift\n-1\n0\n1\n")
    settings = {"population.table": home / "fleet.csv", "population.clients": None}
    return train_here(small(settings | {"federation.rounds": 1}), home / "run").folder


@pytest.fixture
def run(trained, tmp_path):
    return RunFolder(shutil.copytree(trained, tmp_path / "run"))


def typed(meter: str, firmware: str, power=1.0, load=0.0): ...


def begun(path, table, **population):
    path.mkdir()
    (path / "fleet.csv").write_text(table)
    population |= {"env": typed, "table": str(path / "fleet.csv")}
    config, clients = resolve(build_config({"population": population}))
    folder = RunFolder(path)
    folder.write_clients(config, clients)
    folder.write_config(config)
    return folder, clients


def test_a_run_goes_on_with_its_stored_clients(run, caplog):
    (run.path / "clients.table.csv").write_text("shift\n5\n")
    resume_here(run.path, rounds=2)
    assert [client["params"] for client in run.read_evaluation()["clients"]] == SHIFTS
    assert "keeps the clients" in caplog.text


def test_another_draw_keeps_the_stored_rows(tmp_path):
    vary = {"load": {"uniform": [0, 1]}}
    folder, [own] = begun(tmp_path / "run", "meter,firmware\n07,2.10\n", vary=vary)
    _, [new] = reopen(folder, {"population.seed": 1, "population.env": lambda **untyped: None})
    assert new["firmware"] == "2.10" and new["load"] != own["load"]
    with pytest.raises(BadInput, match="both a column"):
        reopen(folder, {"population.kwargs.meter": "1"})


def test_a_run_without_stored_clients_has_those_that_the_first_release_read(tmp_path):
    folder, _ = begun(tmp_path / "run", "meter,firmware,power\n07,2.10,3\n")
    (folder.path / "clients.table.csv").write_text("meter,firmware,power\n07,2.10,3\n8,2,4\n")
    settings = tomllib.loads(folder.config.read_text())
    settings["population"]["clients"] = 2
    del settings["derived"]
    folder.config.write_text(to_toml(settings))
    folder.clients.unlink()
    assert reopen(folder, {})[1] == [
        {"meter": 7, "firmware": 2.1, "power": 3},
        {"meter": 8, "firmware": 2.0, "power": 4},
    ]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"population.seed": 1}, "These are the same clients"),
        ({"population.table": "", "population.vary.shift.values": [1, 2]}, "1 of these 2 clients"),
        ({"population.table": "", "population.vary.shift.uniform": [0, 1]}, None),
        ({"evaluation.episodes": 2}, None),
    ],
)
def test_an_evaluation_says_which_clients_are_not_new(run, overrides, words, caplog):
    open_trained(run.path, overrides, False, run.path)
    assert words in caplog.text if words else not caplog.text


def test_a_released_run_says_so_too(caplog):
    open_trained(TESTS / "released/table-1", {"population.seed": 1}, False, TESTS)
    assert "These are the same clients" in caplog.text


@pytest.mark.parametrize("name", ["evaluation", "clients"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda stored: json.dumps(stored)[:-9], "damaged"),
        (lambda stored: json.dumps(stored | {"clients": [3]}), "damaged .clients.0"),
        (lambda stored: json.dumps(stored | {"clients": []}), "damaged"),
        (lambda stored: json.dumps(stored).replace('"clients"', '"x"'), "clients: field required"),
        (lambda stored: json.dumps(stored).replace("-1.0", "NaN"), "not a finite number"),
        (lambda stored: json.dumps(stored | {"format_version": "1"}), "no format_version"),
        (lambda stored: json.dumps(stored | {"format_version": 2}), "newer fedrac"),
        (lambda stored: "[" * 100_000, "limit of 100 levels"),
    ],
)
def test_a_damaged_file_is_named(run, name, damage, message):
    path = getattr(run, name)
    path.write_text(damage(json.loads(path.read_text())))
    with pytest.raises(BadInput, match=f"{name}.json.*{message}"):
        getattr(run, f"read_{name}")()


def test_a_new_map_in_the_folder_is_no_client_until_it_is_asked_for(tmp_path):
    (maps := tmp_path / "maps").mkdir()
    (maps / "b.osm").write_text("<osm/>")
    config, clients = resolve(build_config({"population": {"maps": str(maps)}}))
    (folder := RunFolder(tmp_path)).write_clients(config, clients)
    folder.write_config(config)
    (maps / "a.osm").write_text("<osm/>")
    assert reopen(folder, {})[1] == [{"map": str(maps / "b.osm")}]
    assert len(reopen(folder, {"population.maps": str(maps.rename(tmp_path / "moved"))})[1]) == 2
