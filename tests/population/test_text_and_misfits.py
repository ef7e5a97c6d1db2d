"""Arguments from the settings and the command line, held to what the environment declares."""

import logging
from typing import Annotated, Literal

import pytest
from helpers import cli, small_on, train_here
from pydantic import Field

import fedrac
from fedrac import BadInput, Config
from fedrac.backends.text_arguments import with_text_arguments
from fedrac.cli.options import context_in, overrides, own_environment
from fedrac.config.sources import build_config, load_config
from fedrac.core.spaces.context import Context
from fedrac.core.terminal import escape_record
from fedrac.population.arguments import check_arguments
from fedrac.population.context import check_context, describe_context

pytestmark = pytest.mark.usefixtures("no_workers")

BOILERS = """
import gymnasium as gym

def boiler(firmware="", model: str = "a", insured="no", mass=1.0, on=False, pump={"kind": ""}):
    return gym.make("Pendulum-v1")
"""


def heater(
    phases: Literal[1, 3] = 1,
    mass: Annotated[float, Field(gt=0)] = 1.0,
    firmware="",
    device="cpu",
    insured=False,
    fins: list[int] = None,  # noqa: RUF013
): ...


def test_a_kwarg_is_text_where_the_environment_takes_text(tmp_path):
    (tmp_path / "boilers.py").write_text(BOILERS)
    typed = ["firmware=2.10", "model=300", "insured=true", "mass=2.50", "on=true", "pump.kind=1e3"]
    population = {"env": "boilers:boiler", "kwargs": {"pump": {"size": 2}}}
    settings = {"import_path": str(tmp_path), "population": population}
    config = with_text_arguments(build_config(settings, own_environment(typed, None, None)))
    texts = {"firmware": "2.10", "model": "300", "insured": "true"}
    expected = {"pump": {"size": 2, "kind": "1e3"}} | texts | {"mass": 2.5, "on": True}
    assert repr(config.population.kwargs) == repr(expected)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"phases": 33}, "1 or 3"),
        ({"mass": -4}, "greater than 0"),
        ({"mass": "4"}, "number"),
        ({"firmware": 2.10}, "in quotes"),
        ({"insured": "NO"}, "takes for true"),
    ],
)
def test_a_misfit_in_the_settings_is_refused(params, message):
    with pytest.raises(BadInput, match=f"{message}.*argument-type"):
        check_arguments(Config(population={"env": heater}), params)
    check_arguments(Config(population={"env": heater, "allow": ["argument-type"]}), params)


def test_what_python_would_take_is_no_misfit():
    kwargs = {"phases": 3, "mass": 2, "firmware": "2.10", "device": 0, "fins": None}
    assert check_arguments(Config(population={"env": heater, "kwargs": kwargs}), {}) is None


def test_a_context_from_the_command_line_is_what_the_policy_knows():
    context = Context(
        [
            {"name": "model", "categories": ["2.1", "2.10", "300"]},
            {"name": "on", "categories": [False, True]},
            {"name": "mass", "low": 1.0, "high": 3.0, "log": False},
        ]
    )
    for model in ("300", "2.10"):
        typed = context_in([f"model={model}", "on=true", "mass=2.50"])
        assert context.read(typed) == {"model": model, "on": True, "mass": 2.5}
    assert context.read({"model": 300, "on": False, "mass": 2})["model"] == "300"
    with pytest.raises(BadInput, match="not trained on"):  # it could be either
        context.read({"model": 2.1, "on": False, "mass": 2})


def test_categories_that_differ_only_in_case_are_refused():
    clients = [{"kind": "boiler"}, {"kind": "BOILER"}]
    with pytest.raises(BadInput, match=r"'boiler'.*'BOILER'|'BOILER'.*'boiler'"):
        describe_context(Config(population={"context": ["kind"]}).population, clients)
    allowed = Config(population={"context": ["kind"], "allow": ["similar-categories"]})
    assert len(describe_context(allowed.population, clients)[0]["categories"]) == 2


@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_a_context_is_told_alike_in_any_units_and_refused_where_it_would_be_clipped(unit):
    population = Config(population={"context": ["mass"]}).population
    context = Context(describe_context(population, [{"mass": 2 * unit}, {"mass": 4 * unit}]))
    assert context.encode({"mass": 4 * unit})[0] == pytest.approx(3**0.5)
    check_context(population, context, {"mass": 5.9 * unit})
    with pytest.raises(BadInput, match=r"too far outside.*context-range"):
        check_context(population, context, {"mass": 6.1 * unit})


def test_a_client_far_outside_a_stated_range_is_refused_before_training():
    stated = {"context": ["mass"], "context_ranges": {"mass": {"uniform": [1, 2]}}}
    with pytest.raises(BadInput, match="too far outside"):
        describe_context(Config(population=stated).population, [{"mass": 1.5}, {"mass": 50}])


def test_a_folder_does_not_hide_the_module_beside_the_settings(tmp_path, monkeypatch):
    (tmp_path / "motors").mkdir()
    (tmp_path / "motors/motors.py").touch()
    (tmp_path / "motors/run.toml").write_text('population.env = "motors:Motor"')
    monkeypatch.chdir(tmp_path)
    config = load_config("motors/run.toml", {"population.controller": "motors:pi"})
    assert config.import_path == str(tmp_path / "motors")


def test_control_codes_in_a_cell_are_printed_as_text(tmp_path):
    (tmp_path / "boilers.py").write_text(BOILERS)
    (tmp_path / "run.toml").write_text('population = {env = "boilers:boiler", table = "fleet.csv"}')
    (tmp_path / "fleet.csv").write_text("mass\n" + "1\n" * 99 + "\x1b[2Jred\n")
    refused = cli("check", tmp_path / "run.toml")
    assert refused.returncode == 2
    assert r"\x1b[2Jred" in refused.stderr and "\x1b" not in refused.stderr

    record = logging.makeLogRecord({"msg": "client %s", "args": ("\x9b2J\r",)})
    assert escape_record(record) and record.getMessage() == r"client \x9b2J\r"


def test_a_run_and_a_policy_file_get_typed_text_and_refuse_a_misfit(tmp_path):
    typed = overrides(["population.kwargs.firmware=2.10", "population.kwargs.fitted=true"])
    with pytest.raises(BadInput, match="'phases' cannot be 33"):
        train_here(small_on(heater, {"population.vary.phases.values": [33]}), tmp_path)
    (tmp_path / "fitted.py").write_text(
        "from probes import Gauge\n"
        "def make(firmware='', fitted=False):\n"
        "    assert firmware == '2.10' and fitted is True\n"
        "    return Gauge()\n"
    )
    here = {"import_path": str(tmp_path)}
    run = train_here(small_on("fitted:make", typed | here), tmp_path / "run")
    own = own_environment(["firmware=2.10", "fitted=true"], None, None) | here
    scored = fedrac.evaluate(run.folder / "policy.safetensors", env="fitted:make", settings=own)
    assert scored["mean_return"] < 0
