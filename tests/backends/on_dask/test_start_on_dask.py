"""A start from the controller on a cluster, whose workers are sent its module."""

from helpers import assert_same_arrays, small_on, train_here
from recorded import write_log
from tanks import Tank, offset

import fedrac
from fedrac.imitation import learner


def test_it_gives_what_one_process_gives(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(learner, "EXCHANGES", 8)
    settings = {"population.controller": "tanks:by_thirds", "federation.start": "controller"}
    config = small_on("tanks:Guarded", settings | {"federation.rounds": 1, "evaluation.every": 0})
    there = fedrac.train(config, tmp_path / "there", scheduler=cluster.client, progress=False)
    assert_same_arrays(there.folder, train_here(config, tmp_path / "here").folder)


def test_so_do_a_correction_a_guard_and_limits(cluster, tmp_path):
    settings = {"population.controller": "kilns:steady", "safety.guard": "kilns:gusty"}
    settings |= {"safety.max_correction": 0.2, "safety.limits": {"fuel": "controller"}}
    config = small_on("kilns:Kiln", settings)
    there = fedrac.train(config, tmp_path / "there", scheduler=cluster.client, progress=False)
    assert_same_arrays(there.folder, train_here(config, tmp_path / "here").folder)


def test_so_do_logs(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(learner, "EXCHANGES", 8)
    log = write_log(tmp_path / "log.csv", Tank(), offset()) | {"logs.reward": "recorded:pay"}
    config = small_on("tanks:Tank", log | {"federation.rounds": 1, "evaluation.every": 0})
    there = fedrac.train(config, tmp_path / "there", scheduler=cluster.client, progress=False)
    assert_same_arrays(there.folder, train_here(config, tmp_path / "here").folder)


def test_so_do_compression_a_slow_client_and_their_replay(cluster, tmp_path):
    settings = {"federation.compression": 8, "federation.exchanges": 2, "federation.staleness": 3}
    settings |= {"population.speeds": [1, 1, 1, 0.4], "federation.clients_per_round": 4}
    config = small_on("tanks:Tank", settings)
    there = fedrac.train(config, tmp_path / "there", scheduler=cluster.client, progress=False)
    assert_same_arrays(there.folder, train_here(config, tmp_path / "here").folder)

    follow = {"federation.schedule_from": str(there.folder), "population.speeds": []}
    config = small_on("tanks:Tank", settings | follow)
    replay = fedrac.train(config, tmp_path / "replay", scheduler=cluster.client, progress=False)
    assert_same_arrays(replay.folder, there.folder)
