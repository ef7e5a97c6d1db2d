import numpy as np
import pytest
from helpers import arrays, assert_same_arrays, random_policy, small_on, train_here
from probes import Counter

import fedrac
from fedrac.federation.client.environments import Environments
from fedrac.federation.tasks import Collect
from fedrac.rollouts.describe import describe
from fedrac.rollouts.gym_simulator import GymSimulator


def collect(env, steps):
    simulator = GymSimulator(env, timeout=600)
    return simulator.collect(random_policy(simulator.spaces), np.zeros((steps, 1), np.float32), 0)


@pytest.mark.parametrize("reuses_array", [False, True])
def test_no_step_joins_two_episodes(reuses_array):
    steps, episodes, *_ = collect(Counter(length=3, terminates=True, reuses_array=reuses_array), 7)
    assert steps.observations.ravel().tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert steps.next_observations.ravel().tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert np.flatnonzero(steps.terminated).tolist() == [2, 5]
    assert not steps.truncated.any()
    assert [episode.total for episode in episodes] == [3, 3]  # not the one that was cut off


@pytest.mark.parametrize("terminates", [False, True])
def test_the_metrics_say_how_long_episodes_are_and_how_they_end(terminates, tmp_path):
    settings = {"population.kwargs": {"length": 7, "terminates": terminates}}
    last = train_here(small_on("probes:Counter", settings), tmp_path).metrics[-1]
    assert (last["episode_length"], last["early_terminations"]) == (7, terminates)


def test_a_ragged_last_minibatch_is_harmless(tmp_path):
    run = train_here(small_on("probes:Counter", {"ppo.steps": 65}), tmp_path)
    assert not any(record["left_out"] for record in run.metrics)
    assert np.isfinite(arrays(tmp_path)["actor"]).all()


def test_an_environment_that_uses_global_randomness_repeats(tmp_path):
    assert_same_arrays(*(train_here(small_on("probes:Sloppy"), tmp_path / n).folder for n in "ab"))


def test_a_living_environments_global_randomness_ignores_evaluation(tmp_path):
    def train(every):
        settings = {"population.keep_alive": True, "evaluation.every": every}
        return train_here(small_on("probes:Sloppy", settings), tmp_path / str(every)).folder

    assert_same_arrays(train(0), train(1))


def test_an_environment_gets_its_own_arguments_and_its_tally_only_adds_metrics(tmp_path):
    run = train_here(small_on("probes:Scribbler", {"population.kwargs.start": [0]}), tmp_path)
    assert run.mean_return == 1 + 2 + 3 + 4 + 5
    assert (run.metrics[-1]["eval_bumps"], "eval_why" in run.metrics[-1]) == (2, False)


LONG = {"population.kwargs.length": 300, "population.clients": 3}


def test_keep_alive_reaches_an_episodes_late_states(tmp_path, caplog):
    run = train_here(small_on("probes:Counter", LONG | {"population.keep_alive": True}), tmp_path)
    assert [record["train_return"] for record in run.metrics] == [None, None, 300]
    assert "keep_alive" not in caplog.text


def test_long_episodes_start_afresh_where_that_is_allowed(tmp_path, caplog):
    allowed = LONG | {"population.allow": ["long-episodes"]}
    run = train_here(small_on("probes:Counter", allowed), tmp_path)
    assert [record["train_return"] for record in run.metrics] == [None] * 3
    assert not caplog.messages


def test_the_evaluation_of_an_endless_environment_ends(tmp_path):
    settings = {"population.kwargs.length": -1, "evaluation.max_steps": 50}
    run = train_here(small_on("probes:Counter", settings), tmp_path)
    assert (run.mean_return, run.cut) == (50, 1)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raises", ["the boiler is empty", "probes.py", "in step"]),
        ("quits", ["SystemExit"]),
        ("nan reward", ["reward that is not finite"]),
        ("nan observation", ["NaN"]),
        ("old api", ["terminated, truncated"]),
    ],
)
def test_a_faulty_client_is_named_and_the_round_goes_on(fault, words, tmp_path, caplog):
    vary = {"population.vary.fault.values": ["none", fault, "none"], "population.clients": 3}
    run = train_here(small_on("probes:Faulty", vary), tmp_path)
    for record in run.metrics:
        assert (record["clients"], record["left_out"][0]["client"]) == ([0, 2], 1)
    for word in [f"Client 1 (fault={fault}) of probes:Faulty", *words]:
        assert word in caplog.text
    assert caplog.text.count("Traceback") <= 1
    assert "host.py" not in caplog.text


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (
            "probes:sized",
            {"population.vary.size.values": [1, 1, 2]},
            r"client 2 \(size=2\).*observation",
        ),
        ("Pendulum-v1", {"population.kwargs.gg": 1}, "Did you mean 'g'"),
        ("Pendulm-v1", {}, "Did you mean 'Pendulum-v1'"),
        ("probes:Countr", {}, "Did you mean 'Counter'"),
        ("nowhere:make", {}, "no module 'nowhere'"),
        (lambda: 3, {}, "not a Gymnasium environment"),
        (lambda: 1 / 0, {}, "ZeroDivisionError"),
    ],
)
def test_a_wrong_environment_is_refused_and_leaves_nothing(env, settings, message, tmp_path):
    with pytest.raises(fedrac.BadInput, match=message):
        train_here(small_on(env, settings), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("steps", [10, 12])
def test_without_bootstrapping_a_time_limit_ends_the_return_on_the_last_step_too(steps):
    settings = {"ppo.bootstrap_time_limits": False, "ppo.steps": steps, "ppo.batch_size": 2}
    environments = Environments(small_on("probes:Counter", settings), [{}])
    policy = random_policy(describe(Counter()))
    collected = environments.rollout(Collect(1, 0, policy.spaces, {}, None), policy).steps
    assert np.flatnonzero(collected.terminated).tolist() == [4, 9]
    assert collected.truncated[-1]
