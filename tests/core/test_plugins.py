import sys

import pytest
from helpers import SMALL, resume_here, train_here

from fedrac import BadInput
from fedrac.config import load_config

ROOM = """
from probes import Counter
print("a banner")
make = lambda: Counter(reward={reward})
"""


@pytest.fixture(autouse=True)
def own_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def project(folder, reward=1):
    folder.mkdir()
    (folder / "room.py").write_text(ROOM.format(reward=reward))
    (folder / "run.toml").write_text('population.env = "room:make"')
    return folder / "run.toml"


def test_two_projects_may_share_a_modules_name(tmp_path, capsys):
    for name, reward in (("a", 1), ("b", 100)):
        config = load_config(project(tmp_path / name, reward), SMALL)
        assert train_here(config, tmp_path / name / "run").mean_return == 5 * reward
    assert resume_here(tmp_path / "a/run", rounds=4).mean_return == 5
    assert "banner" not in capsys.readouterr().out


def test_a_moved_project_resumes_from_its_new_folder(tmp_path, monkeypatch):
    train_here(load_config(project(tmp_path / "old"), SMALL), tmp_path / "old/run")
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    assert resume_here("run", rounds=4).mean_return == 5


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (
            "aggregate = lambda self, weights, updates, memory: weights",
            r"aggregate\(\) should return",
        ),
        (
            "aggregate = lambda self, weights, updates, memory: (weights, {0: weights})",
            r"str\(client\)",
        ),
        ("aggregate = lambda self, weights, updates, memory: 1 / 0", "mistaken.py.*line 3"),
        ("steer = lambda self, weights, client, memory: None", r"steer\(\) should return"),
        ("steer = lambda *_: fedrac.Steering(correction=[1])", r"steer\(\) should return"),
    ],
)
def test_a_mistake_in_a_strategy_beside_the_file_is_named(method, message, tmp_path):
    file = project(tmp_path / "project")
    file.with_name("mistaken.py").write_text(
        f"import fedrac\nclass Mine(fedrac.FedAvg):\n    {method}"
    )
    config = load_config(file, SMALL | {"federation.strategy": "mistaken:Mine"})
    with pytest.raises(BadInput, match=message):
        train_here(config, tmp_path / "run")
