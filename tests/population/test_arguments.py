from dataclasses import dataclass, field
from functools import partial

import gymnasium as gym
import pytest

from fedrac import BadInput
from fedrac.config.sources import build_config, parse_assignments, to_table
from fedrac.population.arguments import environment_arguments
from fedrac.population.draw import draw_clients

ROAD = {"lanes": 3, "sensor": {"kind": "radar", "beams": 8}}
WIDER = {"lanes": 3, "sensor": {"kind": "radar", "beams": 16}}


def takes_anything(**arguments): ...


def has_a_default(config=ROAD): ...


def looks_up_a_dotted_keyword(**arguments):
    return arguments.get("motor.r")


@dataclass(frozen=True)
class Motor:
    r: float = 1.0
    poles: int = 4


@dataclass
class Drive:
    motor: Motor = Motor()
    config: dict = field(default_factory=lambda: ROAD)


def arguments(env, *assignments, **population):
    config = build_config({"population": {"env": env} | population}, parse_assignments(assignments))
    return [environment_arguments(config, params) for params in draw_clients(config)]


def test_setting_one_part_keeps_the_others():
    table = {"population": {"kwargs": {"config": ROAD}}}
    config = build_config(table, {"population.kwargs.config.sensor.beams": 16})
    assert to_table(config)["population"]["kwargs"] == {"config": WIDER}
    assert ROAD["sensor"]["beams"] == 8


def test_setting_the_whole_replaces_it():
    whole = "population.kwargs.config={lanes=1}"
    assert arguments(has_a_default, whole, kwargs={"config": ROAD})[0] == {"config": {"lanes": 1}}


@pytest.mark.parametrize(
    "vary",
    [
        {"config.sensor.beams": {"values": [8, 16]}},
        {"config": {"sensor": {"beams": {"values": [8, 16]}}}},
    ],
)
def test_a_varied_part_joins_the_rest_of_its_argument(vary):
    both = [{"config": ROAD}, {"config": WIDER}]
    assert arguments(takes_anything, vary=vary, kwargs={"config": ROAD}) == both


@pytest.mark.parametrize(
    "env", [has_a_default, Drive, partial(takes_anything, config=ROAD), "NestedRoad-v0"]
)
def test_the_other_parts_come_from_the_environments_own_default(env, monkeypatch):
    spec = gym.envs.registration.EnvSpec("NestedRoad-v0", takes_anything, kwargs={"config": ROAD})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert arguments(env, "population.kwargs.config.sensor.beams=16")[0] == {"config": WIDER}


def test_a_name_reaches_into_a_dataclass_and_a_list():
    assert arguments(Drive, kwargs={"motor.r": 2})[0] == {"motor": Motor(r=2)}
    legs = {"kwargs": {"legs": [1, 2]}, "vary": {"legs.1": {"values": [5]}}}
    assert arguments(takes_anything, **legs) == [{"legs": [1, 5]}]


@pytest.mark.parametrize(
    ("env", "name"),
    [
        ("Hopper-v5", "geom.leg_geom.size"),
        ("Hopper-v5", "joint.knee.damping"),
        (takes_anything, "body.torso.mass"),
        (looks_up_a_dotted_keyword, "motor.r"),
    ],
)
def test_a_robots_edits_and_a_keyword_that_has_a_dot_keep_their_names(env, name):
    assert arguments(env, kwargs={name: 2})[0] == {name: 2}


def test_an_argument_may_be_called_body():
    def boat(body=None): ...

    body = {"mass": 3, "hull": {"mass": 2}}
    assert arguments(boat, kwargs={"body": body})[0] == {"body": body}


def test_a_later_layer_displaces_only_the_parts_that_it_sets():
    vary = {"motor.r": {"values": [1, 2]}}
    fixed = arguments(takes_anything, "population.kwargs.motor={r=5}", vary=vary)
    assert fixed[:2] == [{"motor": {"r": 5}}] * 2
    beside = arguments(takes_anything, "population.kwargs.motor={l=5}", vary=vary)
    assert beside == [{"motor": {"l": 5, "r": 1}}, {"motor": {"l": 5, "r": 2}}]


@pytest.mark.parametrize(
    ("name", "message"),
    [("config.lanes.left", "config.lanes is 3.*no part 'left'"), ("config..lanes", "not an arg")],
)
def test_a_part_that_cannot_be_there_is_refused(name, message):
    with pytest.raises(BadInput, match=message):
        arguments(has_a_default, kwargs={name: 1})
