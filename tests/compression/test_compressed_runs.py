from contextlib import contextmanager

import numpy as np
import pytest
from compressors import Creep, Halves
from helpers import arrays, assert_same_arrays, resume_here, small_on, small_sac, train_here

import fedrac
from fedrac.backends.local import make_host
from fedrac.compression import downlink
from fedrac.runs.train import start

WIDE = {"ppo.actor_hidden": [48, 48], "ppo.critic_hidden": [48, 48], "evaluation.every": 0}
EIGHT = {"federation.compression": 8}


def traffic(run, way):
    return run.metrics[-1][f"bytes_{way}"]


def everyone(settings):
    return small_on("tanks:Tank", WIDE | {"federation.clients_per_round": 4} | settings)


@pytest.mark.parametrize(
    ("settings", "saving"),
    [(EIGHT, 8), ({"federation.compression": 24}, 24), ({"federation.codec": Halves}, 2)],
)
def test_it_sends_so_many_times_fewer_bytes_each_way(tmp_path, settings, saving):
    plain = train_here(everyone({}), tmp_path / "plain")
    run = train_here(everyone(settings), tmp_path / "compressed")
    for way in ("up", "down"):
        assert traffic(plain, way) / traffic(run, way) == pytest.approx(saving, rel=0.1)


def test_what_a_message_leaves_out_arrives_later(tmp_path):
    settings = {"federation.transform": Creep, "federation.rounds": 20}
    exact = arrays(train_here(everyone(settings), tmp_path / "exact").folder)["actor"]
    run = train_here(everyone(settings | {"federation.compression": 32}), tmp_path / "run")
    stored = arrays(run.folder)
    # Each weight has moved by about 0.02. Without feedback, over half of that would be lost.
    assert np.std(stored["actor"] - exact) < 0.004
    assert np.std(stored["held_weights/0/actor"] - exact) < 0.006


@pytest.mark.parametrize(
    ("small", "settings"),
    [
        (small_on, {"federation.exchanges": 2}),
        (small_on, {"federation.order": "two-stage", "diagnostics.every": 1}),
        (small_on, {"federation.strategy": "scaffold", "federation.transform": Creep}),
        (small_sac, {}),
    ],
)
def test_it_resumes_to_the_same_bits(tmp_path, small, settings):
    whole = train_here(small("tanks:Tank", EIGHT | settings), tmp_path / "whole")
    train_here(small("tanks:Tank", EIGHT | settings | {"federation.rounds": 1}), tmp_path / "parts")
    assert_same_arrays(resume_here(tmp_path / "parts", 3).folder, whole.folder)


def test_any_host_can_take_over_in_mid_round(tmp_path):
    @contextmanager
    def forgetful(config, clients):
        yield lambda tasks: list(map(make_host(config, clients), tasks))

    config = everyone(EIGHT | {"federation.exchanges": 2})
    start(config, tmp_path / "forgetful", forgetful)
    assert_same_arrays(tmp_path / "forgetful", train_here(config, tmp_path / "whole").folder)


def test_a_second_stage_gets_the_actor_that_took_the_steps(tmp_path):
    sent = {}

    @contextmanager
    def watched(config, clients):
        host = make_host(config, clients)

        def run(tasks):
            if tasks[0].kind == "train":
                sent.setdefault(tasks[0].round, []).append(tasks[0].weights["actor"])
            return list(map(host, tasks))

        yield run

    start(everyone(EIGHT | {"federation.order": "two-stage"}), tmp_path, watched)
    assert np.array_equal(*sent[3]) and not np.array_equal(sent[2][0], sent[3][0])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"privacy.epsilon": 2.0}, "privacy.epsilon does not work with federation.compression"),
        ({"privacy.secure_aggregation": True}, "does not work with federation.compression"),
        ({"federation.mode": "alone"}, "takes no federation.compression"),
        ({"federation.strategy": "fedper"}, "fedper, which has private parts"),
        ({"federation.codec": Creep}, "subclass of fedrac.Codec"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(tmp_path, settings, words):
    with pytest.raises(fedrac.BadInput, match=words):
        train_here(small_on("tanks:Tank", EIGHT | settings), tmp_path)


def test_too_many_copies_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(downlink, "MOST_HELD", 100)
    with pytest.raises(fedrac.BadInput, match="a copy of each client's networks"):
        train_here(small_on("tanks:Tank", EIGHT), tmp_path)


def test_a_rounds_first_exchange_gets_half_of_the_bytes_on_the_way_down(tmp_path):
    sizes = []

    class Noting(fedrac.Codec):
        def encode(self, vector, size):
            sizes.append(size / vector.nbytes)
            return super().encode(vector, size)

    settings = {"population.clients": 1, "federation.clients_per_round": 1, "federation.rounds": 2}
    settings |= {"ppo.actor_hidden": [64, 64], "ppo.critic_hidden": [64, 64], "ppo.adaptive": False}
    settings |= {
        "federation.exchanges": 4,
        "federation.compression": 20,
        "federation.codec": Noting,
    }
    train_here(small_on("tanks:Tank", settings), tmp_path)
    # In each exchange, two networks go down and then two changes go up.
    second_round = np.reshape(sizes[-16:], (4, 2, 2))
    assert second_round[:, 0, 0] == pytest.approx([1 / 10, 1 / 30, 1 / 30, 1 / 30], rel=0.01)
    assert second_round[:, 1] == pytest.approx(1 / 20, rel=0.01)
