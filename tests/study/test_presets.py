import pytest

from fedrac import Config
from fedrac.presets import STUDIES, preset_names
from fedrac.runs.resolve import resolve
from fedrac.study.arms import expand
from fedrac.study.spec import read_spec

ARMS = {
    "figure-1": 18,
    "figure-2": 8,
    "figure-3": 24,
    "fleet-cars": 5,
    "fleet-tasks": 7,
    "private-cars": 4,
    "theory": 50,
    "second-trial-cars": 6,
    "second-trial-robots": 10,
    "strategies": 14,
    "trial-cars": 8,
    "trial-depth": 4,
    "trial-driving": 2,
    "trial-learner": 6,
    "trial-robots": 4,
    "trial-strategies": 8,
}


@pytest.mark.parametrize("name", preset_names(STUDIES))
def test_every_study_preset_expands(name, monkeypatch, tmp_path):
    (tmp_path / "town.osm").touch()  # only its name is needed here
    monkeypatch.setattr("fedrac.envs.driving.maps.find_maps", lambda _: [tmp_path / "town.osm"])
    assert len(expand(read_spec(name))) == ARMS[name]


def test_the_default_learners_tasks_set_nothing_of_it():
    defaults = resolve(Config())[0].ppo.model_dump()
    assert [arm.config.ppo.model_dump() for arm in expand(read_spec("fleet-tasks"))] == [
        defaults
    ] * 7
