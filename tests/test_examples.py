import json

import numpy as np
from helpers import SMALL, TESTS, arrays, assert_same_arrays, cli, resume_here, small, train_here

import fedrac
from fedrac.config import load_config

EXAMPLES = TESTS.parent / "examples"


def test_the_fleet_learns_a_thermostat_from_any_working_directory(tmp_path):
    result = cli("train", EXAMPLES / "fleet/fleet.toml", "--workers=1", "--out=run", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    scores = json.loads((tmp_path / "run/evaluation.json").read_text())
    assert scores["clients"][2]["params"] == {
        "heater_kw": 4,
        "loss_kw_per_degree": 0.08,
        "mean_outside": -3,
    }
    cold, hot = fedrac.load_policy(tmp_path / "run").act([[16, 0, 0], [26, 0, 0]])[:, 0]
    assert cold > 0.8 > 0.2 > hot


def test_a_users_strategy_changes_the_run_and_its_memory_survives_a_resume(tmp_path):
    def train(name, rounds):
        config = load_config(
            EXAMPLES / "strategy/momentum.toml", SMALL | {"federation.rounds": rounds}
        )
        return train_here(config, tmp_path / name).folder

    whole, plain = train("whole", 3), train_here(small(), tmp_path / "plain").folder
    assert_same_arrays(whole, resume_here(train("parts", 1), rounds=3).folder)
    assert not np.array_equal(arrays(whole)["actor"], arrays(plain)["actor"])
