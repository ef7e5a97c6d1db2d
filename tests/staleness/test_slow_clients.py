"""Rounds that go on without slow clients, in a simulation."""

import json
import random
import shutil

import numpy as np
import pytest
import tomli_w
from helpers import arrays, assert_same_arrays, resume_here, small_on, small_sac, train_here

import fedrac
from fedrac.config.base import with_values
from fedrac.core.errors import BadInput

FLEET = {"federation.clients_per_round": 4, "federation.rounds": 9, "evaluation.every": 0}
SLOW = FLEET | {"population.speeds": [1, 1, 1, 0.25], "federation.staleness": 5}


def tanks(settings):
    return small_on("tanks:Tank", settings)


def arrivals(run):
    return [
        (line["round"], each["client"], each["rounds_late"])
        for line in run.metrics
        for each in line["schedule"]["arrived"]
    ]


def test_rounds_go_on_and_the_slow_client_counts_when_it_is_done(tmp_path):
    run = train_here(tanks(SLOW), tmp_path)
    # Round 1 waits half as long again. After that the client is known to be slow.
    times = [1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5, 8.5, 9.5]
    assert [line["simulated_time"] for line in run.metrics] == times
    assert arrivals(run) == [(4, 3, 3), (8, 3, 3)]
    assert [line["round"] for line in run.metrics if 3 in line["clients"]] == [4, 8]
    assert [line["round"] for line in run.metrics if line["schedule"]["behind"]] == [1, 5, 9]
    assert run.metrics[-1]["env_steps"] - run.metrics[0]["env_steps"] == 128 * (3 * 8 + 2)


def test_without_staleness_a_round_takes_as_long_as_its_slowest_client(tmp_path):
    run = train_here(tanks(SLOW | {"federation.staleness": 0}), tmp_path / "waiting")
    assert [line["simulated_time"] for line in run.metrics] == list(range(4, 40, 4))
    assert_same_arrays(run.folder, train_here(tanks(FLEET), tmp_path / "plain").folder)


@pytest.mark.parametrize("speeds", [[], [1, 1, 0.9, 0.7]])
def test_a_fleet_that_keeps_up_trains_as_it_would_without_staleness(tmp_path, speeds):
    settings = FLEET | {"federation.exchanges": 2}
    run = train_here(tanks(SLOW | settings | {"population.speeds": speeds}), tmp_path / "stale")
    assert_same_arrays(run.folder, train_here(tanks(settings), tmp_path / "plain").folder)


class Even(fedrac.Transform):
    def change(self, change):
        return np.full_like(change, 1 / 64)


def test_a_late_change_is_discounted_by_the_root_of_its_age(tmp_path):
    seen = {}

    class Watching(fedrac.FedAvg):
        def aggregate(self, weights, updates, memory):
            for update in updates:
                seen[self.scope.round, update.client] = float(np.mean(update.weights - weights))
            return super().aggregate(weights, updates, memory)

    own = {"federation.strategy": Watching, "federation.transform": Even}
    train_here(tanks(SLOW | own | {"federation.rounds": 4}), tmp_path)
    assert seen[4, 0] == pytest.approx(1 / 64, rel=1e-4)
    assert seen[4, 3] == pytest.approx(1 / 64 / 2, rel=1e-4)
    assert not {(1, 3), (2, 3), (3, 3)} & seen.keys()


def test_a_report_past_the_staleness_is_left_out_and_said_to_be(tmp_path, caplog):
    run = train_here(tanks(SLOW | {"federation.staleness": 2}), tmp_path)
    assert all(line["clients"] == [0, 1, 2] for line in run.metrics)
    assert "3 rounds late" in run.metrics[3]["left_out"][0]["cause"]
    assert caplog.text.count("Client 3's steps are wasted") == 1


PAIRS = {
    "exchanges": lambda: tanks(SLOW | {"federation.exchanges": 3}),
    "compression": lambda: tanks(SLOW | {"federation.exchanges": 2, "federation.compression": 8}),
    "fedprox": lambda: tanks(SLOW | {"federation.strategy": "fedprox"}),
    "fedkl": lambda: tanks(SLOW | {"federation.strategy": "fedkl", "federation.local_rollouts": 2}),
    "sac": lambda: small_sac("tanks:Tank", SLOW),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_a_resume_with_a_task_under_way_and_a_replay_give_the_same_bits(tmp_path, pair):
    config = PAIRS[pair]()
    whole = train_here(config, tmp_path / "whole")
    assert len(arrivals(whole)) == 2

    def stop(record):
        if record["round"] == 6:
            raise fedrac.Stop

    train_here(config, tmp_path / "parts", stop)
    assert any(name.startswith("late/3/") for name in arrays(tmp_path / "parts"))
    assert_same_arrays(resume_here(tmp_path / "parts").folder, whole.folder)

    follow = {"federation.schedule_from": str(whole.folder), "population.speeds": []}
    replay = train_here(with_values(config, follow), tmp_path / "replay")
    assert_same_arrays(replay.folder, whole.folder)


@pytest.mark.parametrize("seed", range(6))
def test_any_speeds_keep_the_quorum_and_count_each_task_once(tmp_path, seed):
    rng = random.Random(seed)
    settings = SLOW | {
        "population.clients": 7,
        "population.speeds": [10 ** rng.uniform(-1, 0) for _ in range(7)],
        "federation.clients_per_round": rng.choice([2, 4, 7]),
        "federation.quorum": rng.choice([0, 0.5]),
        "federation.exchanges": rng.choice([1, 2]),
        "federation.staleness": 50,
    }
    needed = max(1, settings["federation.quorum"] * settings["federation.clients_per_round"])
    working = set()
    for line in train_here(tanks(settings), tmp_path).metrics:
        schedule = line["schedule"]
        in_time = set(schedule["asked"]) - set(schedule["behind"])
        arrived = {each["client"] for each in schedule["arrived"]}
        assert len(in_time) >= needed
        assert not working.intersection(schedule["asked"])
        working |= set(schedule["behind"])
        assert arrived <= working
        assert line["clients"] == sorted(in_time | arrived)
        working -= arrived


def test_a_slow_client_plays_only_in_evaluations_that_may_end_the_run(tmp_path):
    scored = SLOW | {"evaluation.every": 3}
    run = train_here(tanks(scored), tmp_path / "whole")
    left_out = [line.get("eval_left_out", []) for line in run.metrics[2::3]]
    assert [[each["client"] for each in listed] for listed in left_out] == [[3], [3], []]

    stopped = train_here(tanks(scored | {"evaluation.target": -1e6}), tmp_path / "target")
    assert len(stopped.metrics) == 3
    assert "eval_left_out" not in stopped.metrics[-1]


def test_the_best_policy_is_scored_on_every_client_when_patience_runs_out(tmp_path):
    mostly_slow = {"population.speeds": [1, 0.1, 0.1, 0.1], "federation.quorum": 0.25}
    idle = {"ppo.learning_rate": 1e-12, "evaluation.every": 1, "evaluation.patience": 1}
    beside = {"population.controller": "tanks:offset"}
    run = train_here(tanks(SLOW | mostly_slow | idle | beside), tmp_path)
    assert len(run.metrics) < 9
    best = json.loads((tmp_path / "best.json").read_text())
    for evaluation in (best, best["confirmed"]):
        assert [each["references"]["controller"] for each in evaluation["clients"]] == [
            pytest.approx(-10)
        ] * 4


@pytest.mark.parametrize("compression", [1, 8])
def test_a_run_with_a_slow_client_can_start_from_the_controller(tmp_path, compression):
    start = {"population.controller": "tanks:offset", "federation.start": "controller"}
    run = train_here(tanks(SLOW | start | {"federation.compression": compression}), tmp_path)
    assert arrivals(run) == [(4, 3, 3), (8, 3, 3)]


class FailsOnce(fedrac.Transform):
    def change(self, change):
        return change * (np.nan if (self.scope.round, self.scope.client) == (2, 0) else 1)


def test_clients_that_are_still_working_count_towards_the_quorum(tmp_path):
    settings = SLOW | {"population.speeds": [1, 1, 0.25, 0.25], "federation.transform": FailsOnce}
    run = train_here(tanks(settings), tmp_path / "run")
    assert run.metrics[1]["clients"] == [1]
    follow = {"federation.schedule_from": str(run.folder)}
    assert_same_arrays(train_here(tanks(settings | follow), tmp_path / "replay").folder, run.folder)


def test_a_replay_that_goes_another_way_or_has_no_schedule_is_refused(tmp_path):
    train_here(tanks(SLOW), tmp_path / "first")
    metrics = shutil.copytree(tmp_path / "first", tmp_path / "damaged") / "metrics.jsonl"
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    lines[2]["schedule"]["asked"] = "all"
    metrics.write_text("".join(f"{json.dumps(line)}\n" for line in lines))

    follow = SLOW | {"federation.schedule_from": str(tmp_path / "first")}
    faults = {
        "after round 1, the networks differ": {"seed": 1},
        "Set federation.rounds = 9": {"federation.rounds": 10},
        "takes a run's folder": {"federation.schedule_from": str(tmp_path)},
        "asked": {"federation.schedule_from": str(metrics.parent)},
    }
    for number, (words, settings) in enumerate(faults.items()):
        with pytest.raises(BadInput, match=words):
            train_here(tanks(follow | settings), tmp_path / str(number))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"privacy.secure_aggregation": True}, "does not work with"),
        ({"privacy.epsilon": 5}, "does not work with"),
        ({"federation.strategy": "scaffold"}, "scaffold"),
        ({"federation.strategy": "fedper"}, "fedper"),
        ({"federation.strategy": "clustered"}, "clustered"),
        ({"federation.order": "two-stage"}, "two-stage"),
        ({"federation.mode": "alone"}, "federation.staleness"),
        ({"diagnostics.every": 1}, "diagnostics.every"),
        ({"population.speeds": [1] * 5}, "5 speeds for 4 clients"),
        ({"population.speeds": [1, 0]}, "population.speeds"),
        ({"federation.staleness": 0, "federation.schedule_from": "run"}, "needs the"),
    ],
)
def test_what_cannot_work_with_it_is_refused_by_name(tmp_path, settings, words):
    with pytest.raises(BadInput, match=words):
        train_here(tanks(SLOW | settings), tmp_path / "run")
    assert not (tmp_path / "run/checkpoint.safetensors").exists()


def test_a_study_compares_the_times_and_a_run_can_be_personalised(tmp_path):
    config = tanks(SLOW | {"federation.rounds": 4, "evaluation.every": 4})
    settings = config.model_dump(exclude_unset=True, exclude_none=True)
    study = {"seeds": 1, "grid": {"federation.staleness": [0, 5]}, "references": ["pooled"]}
    (tmp_path / "study.toml").write_text(tomli_w.dumps(settings | {"study": study}))
    done = fedrac.run_study(tmp_path / "study.toml", tmp_path / "study", workers=1, progress=False)
    assert [row["simulated_time"] for row in done.summary] == [16, 4.5, 16]
    assert "Simulated time" in (tmp_path / "study/report.html").read_text()

    run = train_here(config, tmp_path / "run")
    own = fedrac.personalise(run.folder, tmp_path / "own", rounds=1, workers=1, progress=False)
    assert len(own["clients"]) == 4
