from operator import attrgetter

import pytest
from helpers import TESTS

from fedrac import BadInput
from fedrac.config import load_config
from fedrac.runs.resolve import reopen, resolve
from fedrac.store.folder import RunFolder

PAPER = {"analysis.schedule": "paper", "federation.rounds": 7}
VALUES = {"population.clients": None, "population.vary.shift": {"values": [1, 2, 3]}}
CRITIC = "ppo.critic_learning_rate"


def stored(path, preset, settings):
    folder = RunFolder(path)
    folder.write_config(resolve(load_config(preset, settings))[0])
    return folder


def value_of(key, source, overrides=None):
    return attrgetter(key)(resolve(load_config(source, overrides))[0])


@pytest.mark.parametrize(
    ("preset", "first", "then", "key", "value"),
    [
        ("mountain-cars", {}, {"ppo.learning_rate": 0.5}, CRITIC, 0.5),
        ("mountain-cars", {CRITIC: 0.01}, {"ppo.learning_rate": 0.5}, CRITIC, 0.01),
        ("mountain-cars", {}, {"ppo.learning_rate": 0.5, CRITIC: 0.01}, CRITIC, 0.01),
        ("mountain-cars", {}, {"ppo.optimizer": "adam"}, "ppo.standardise_advantages", False),
        ("mountain-cars", VALUES, {"population.vary.shift.values": [1]}, "population.clients", 1),
        ("mountain-cars", {}, {"population.clients": 2}, "federation.clients_per_round", 2),
        ("mountain-cars", VALUES, {"population.clients": 9}, "federation.clients_per_round", 6),
        ("tabular", {}, {"population.clients": 99}, "federation.clients_per_round", 99),
        ("tabular", PAPER, {"federation.rounds": 9}, "analysis.horizon", 9),
    ],
)
def test_what_was_derived_is_derived_again(preset, first, then, key, value, tmp_path):
    assert value_of(key, stored(tmp_path, preset, first).config, then) == value


@pytest.mark.parametrize("edited", ["\nlearning_rate", "\ncritic_learning_rate"])
def test_an_edit_to_the_file_counts_too(edited, tmp_path):
    path = stored(tmp_path, "mountain-cars", {}).config
    start = path.read_text().index(edited)
    path.write_text(path.read_text()[:start] + path.read_text()[start:].replace("0.01", "0.5", 1))
    assert value_of(CRITIC, path) == 0.5


def test_a_released_file_is_derived_again_and_a_users_own_is_not(tmp_path):
    released, faster = TESTS / "released/table-1/config.toml", {"ppo.learning_rate": 0.5}
    assert value_of(CRITIC, released, faster) == 0.5
    (tmp_path / "own.toml").write_text("[ppo]\nlearning_rate = 0.1\ncritic_learning_rate = 0.1")
    assert value_of(CRITIC, tmp_path / "own.toml", faster) == 0.1


def test_more_rounds_keep_the_horizon_from_then_on(tmp_path):
    folder = stored(tmp_path, "tabular", PAPER)
    config, _ = reopen(folder, {"federation.rounds": 9})
    folder.write_config(config)
    assert config.analysis.horizon == value_of("analysis.horizon", folder.config) == 7


@pytest.mark.parametrize("line", ['"ppo.steps" = 2048', "most_clients_per_round = 0"])
def test_a_wrong_record_is_refused(line, tmp_path):
    (tmp_path / "run.toml").write_text(f"[derived]\n{line}")
    with pytest.raises(BadInput, match="Delete that line"):
        value_of("seed", tmp_path / "run.toml")
