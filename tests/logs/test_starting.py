"""Runs that begin at the logged controller, and learn on from its logs."""

import itertools
import json

import numpy as np
import pytest
from gymnasium.wrappers import TransformObservation
from helpers import assert_same_arrays, resume_here, small_on, small_sac, train_here
from recorded import COLUMNS, Counted, Untouchable, write_log
from tanks import Switch, Tank, by_thirds, exact, offset

import fedrac
from fedrac.cli.train import print_outcome
from fedrac.imitation import update
from fedrac.report.run_page import write_run_report
from fedrac.runs.check import check

pytestmark = pytest.mark.usefixtures("no_workers")

ONE = {"population.clients": 1, "federation.clients_per_round": 1}
NO_ROUNDS = ONE | {"federation.rounds": 0}
LEVELS = [[-0.8], [0.0], [0.8]]


def test_without_rounds_no_step_is_taken_and_no_return_is_claimed(tmp_path, capsys):
    settings = NO_ROUNDS | write_log(tmp_path / "log.csv", Tank(), exact()) | {"logs.reward": ""}
    config = small_on(Untouchable, settings | {"population.controller": "tanks:exact"})
    run = train_here(config, tmp_path / "run")
    assert run.policy.act(LEVELS)[:, 0] == pytest.approx([3.4, 5, 6.6], abs=0.02)
    assert run.mean_return is None and run.metrics == []
    print_outcome(run)
    summary = capsys.readouterr().out
    assert "explains 100.0% of the controller's variance, on the tenth of 400 logged" in summary
    assert "Unknown, as the policy has not taken a step" in summary
    assert "its return is unknown" in write_run_report(run.folder).read_text()


def test_the_fit_is_judged_on_the_end_of_the_log(tmp_path):
    calls = iter(range(400))
    retuned = write_log(
        tmp_path / "log.csv", Tank(), lambda x: 5 + (2 if next(calls) < 360 else -2) * x
    )
    lines = check(small_on(Untouchable, NO_ROUNDS | retuned))
    assert "The imitation is poor: it explains 0.0%" in "\n".join(lines)


def test_choices_are_imitated_and_training_goes_on_from_there(tmp_path):
    settings = NO_ROUNDS | write_log(tmp_path / "log.csv", Switch(), by_thirds())
    run = train_here(small_on("tanks:Switch", settings), tmp_path / "run")
    assert run.policy.act(LEVELS).tolist() == [1, 2, 3]
    assert all(line["train_return"] > -1 for line in resume_here(run.folder, 2).metrics)


def test_sac_improves_on_the_logs_without_a_drop_and_resumes_to_the_same_bits(tmp_path):
    settings = write_log(tmp_path / "log.csv", Tank(), offset()) | {"logs.reward": "recorded:pay"}
    settings |= {"population.clients": 2, "federation.clients_per_round": 2, "sac.gamma": 0.5}
    settings |= {"sac.learning_rate": 0.01, "sac.critic_learning_rate": 0.01, "sac.steps": 50}
    settings |= {"evaluation.every": 1, "population.controller": "tanks:offset"}
    whole = train_here(
        small_sac("tanks:Tank", settings | {"federation.rounds": 16}), tmp_path / "whole"
    )
    returns = [line["eval_return"] for line in whole.metrics]
    assert min(returns) > -10.2 and returns[-1] > -2  # the controller earns −10
    assert min(line["train_return"] for line in whole.metrics) > -12.5
    assert json.loads((whole.folder / "evaluation.json").read_text())["references"].keys() == {
        "controller"
    }
    train_here(small_sac("tanks:Tank", settings | {"federation.rounds": 0}), tmp_path / "parts")
    resume_here(tmp_path / "parts", 3)
    assert_same_arrays(resume_here(tmp_path / "parts", 16).folder, whole.folder)
    fedrac.personalise(whole.folder, tmp_path / "own", rounds=1, episodes=6)
    assert fedrac.load_policy(tmp_path / "own", client=1).act([0.0]) == pytest.approx([5], abs=0.5)


def test_a_slow_client_learns_on_from_its_log_and_resumes_to_the_same_bits(tmp_path):
    settings = write_log(tmp_path / "log.csv", Tank(), offset()) | {"logs.reward": "recorded:pay"}
    settings |= {"population.clients": 2, "federation.clients_per_round": 2}
    settings |= {"population.speeds": [1, 0.3], "federation.staleness": 5}
    whole, parts = (
        train_here(small_sac("tanks:Tank", settings | {"federation.rounds": n}), tmp_path / str(n))
        for n in (6, 2)
    )
    assert [line["round"] for line in whole.metrics if 1 in line["clients"]] == [3]
    assert_same_arrays(resume_here(parts.folder, 6).folder, whole.folder)


def test_sac_from_a_random_start_learns_from_the_logs_at_once(tmp_path):
    rng = np.random.default_rng(0)
    log = write_log(tmp_path / "log.csv", Tank(), lambda _: rng.uniform(0, 10, 1).astype("f"))
    settings = ONE | {"federation.start": "random", "federation.rounds": 20, "sac.steps": 1}
    settings |= {"sac.learning_rate": 0.01, "sac.critic_learning_rate": 0.01, "sac.gamma": 0.5}
    run = train_here(small_sac(Tank, settings | log | {"evaluation.every": 0}), tmp_path / "run")
    assert run.policy.act(LEVELS)[:, 0] == pytest.approx([3.4, 5, 6.6], abs=0.6)


def test_a_client_without_a_log_is_refused_or_takes_part_without(tmp_path):
    write_log(tmp_path / "Oslo.csv", Tank(), exact())
    settings = COLUMNS | {"logs.path": str(tmp_path / "{name}.csv"), "federation.rounds": 0}
    settings |= {"population.names": ["Rome", "Oslo", "Bern", "Riga"]}
    with pytest.raises(fedrac.BadInput, match=r"no log .*Rome.csv.*missing-logs"):
        train_here(small_sac(Tank, settings), tmp_path / "run")
    allowed = small_sac(Tank, settings | {"population.allow": ["missing-logs"]})
    assert train_here(allowed, tmp_path / "run").policy.act([0.8]) == pytest.approx(6.6, abs=0.05)


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (small_on, {"federation.start": "random"}, "logs have no effect without"),
        (small_sac, {"federation.start": "random", "federation.rounds": 0}, "rounds is 0"),
        (small_sac, {"logs.reward": ""}, "SAC learns from the logs' rewards"),
        (small_sac, {"federation.mode": "pooled"}, "logs.path in mode 'pooled'"),
        (small_on, {"privacy.epsilon": 2.0}, "the imitation is not protected"),
        (small_on, {"logs.path": "", "federation.start": "logs"}, "This run starts from logs"),
    ],
)
def test_what_logs_cannot_do_is_refused_by_name(make, settings, message, tmp_path):
    settings = write_log(tmp_path / "log.csv", Tank(), exact()) | settings
    with pytest.raises(fedrac.BadInput, match=message):
        train_here(make(Tank, settings), tmp_path / "run")


def test_a_column_in_other_units_is_refused_before_the_policy_takes_a_step(tmp_path):
    Counted.taken.clear()
    kelvin = TransformObservation(Tank(), lambda level: level + 273, None)
    settings = ONE | write_log(tmp_path / "log.csv", kelvin, lambda level: level - 268)
    with pytest.raises(fedrac.BadInput, match=r"'level' lies from 272.* to 273.*unlike-logs"):
        train_here(small_sac(Counted, settings), tmp_path / "run")
    assert not Counted.taken


def test_memory_is_fitted_to_parts_of_a_long_log_that_begin_with_an_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(update, "LONGEST_SEQUENCE", 40)
    steps = itertools.cycle(range(10))
    ramp = write_log(tmp_path / "log.csv", Tank(), lambda level: 0 * level + next(steps))
    run = train_here(small_on(Tank, NO_ROUNDS | ramp | {"network.memory": 8}), tmp_path / "run")
    actor = run.policy.start()
    assert [actor.act([0.0])[0] for _ in range(10)] == pytest.approx(range(10), abs=0.5)
