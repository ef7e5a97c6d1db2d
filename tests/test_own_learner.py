"""A learner with a third network and a client's state, which `toy_learner.py` adds by itself."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import arrays, assert_same_arrays, cli, resume_here, train_here
from seams import TOYS, toy, toy_arguments
from toy_learner import Replaying

import fedrac
from fedrac.backends.local import inline
from fedrac.runs.train import start

EVERYONE = {"federation.clients_per_round": 3}


def test_it_learns_with_all_three_networks(tmp_path):
    run = train_here(toy("learner", EVERYONE | {"federation.rounds": 40}), tmp_path)
    assert run.policy.act([[-1.0], [1.0]])[:, 0] == pytest.approx([3, 7], abs=0.4)
    assert [line["remembered"] for line in run.metrics[:4]] == [128, 256, 300, 300]
    stored = arrays(tmp_path)
    assert stored["model"].any() and stored["learner/scale"] == pytest.approx(
        run.metrics[-1]["advantage_rms"], rel=0.2
    )
    assert not [name for name in stored if "next_observations" in name]


@pytest.mark.parametrize("name", TOYS)
def test_a_run_that_is_killed_resumes_to_the_same_bits(name, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("DIES_IN", "4")
        killed = cli(
            "train", *toy_arguments(name, tmp_path), "--out", tmp_path / "killed", "--workers=1"
        )
    assert killed.returncode == -9, killed.stderr
    whole = train_here(toy(name), tmp_path / "whole")
    assert_same_arrays(resume_here(tmp_path / "killed").folder, whole.folder)


def test_a_round_that_does_not_count_leaves_the_clients_state_as_it_was(tmp_path):
    @contextmanager
    def unheard_in_round_2(config, clients):
        def run(tasks):
            outcomes = backend(tasks)
            if (tasks[0].kind, tasks[0].round) == ("train", 2):
                outcomes[0].changes["actor"][:] = np.nan  # its state is stored all the same
            return outcomes

        with inline(config, clients) as backend:
            yield run

    settings = EVERYONE | {"federation.rounds": 3}
    run = start(toy("learner", settings), tmp_path, unheard_in_round_2)
    assert run.metrics[2]["remembered"] == pytest.approx((256 + 300 + 300) / 3)


@pytest.mark.parametrize(
    "settings",
    [
        {"privacy.secure_aggregation": True},
        {"federation.mode": "alone"},
        {"federation.order": "critic-first", "federation.exchanges": 2},
        {"federation.strategy": "scaffold", "federation.server_optimizer": "adam"},
    ],
)
def test_the_state_goes_on_with_other_features(settings, tmp_path):
    settings = EVERYONE | {"federation.strategy": "fedavg"} | settings
    whole = train_here(toy("learner", settings), tmp_path / "whole")
    assert [line["remembered"] for line in whole.metrics[:3]] == [128, 256, 300]
    train_here(toy("learner", settings | {"federation.rounds": 2}), tmp_path / "parts")
    assert_same_arrays(resume_here(tmp_path / "parts", 5).folder, whole.folder)


def test_a_lost_state_stops_a_simulated_run(tmp_path):
    train_here(toy("learner"), tmp_path)
    shutil.rmtree(tmp_path / "client-states")
    with pytest.raises(fedrac.BadInput, match=r"cannot go on without client \d's state"):
        resume_here(tmp_path, 6)


def test_a_users_file_among_the_states_is_not_overwritten(tmp_path):
    (mine := tmp_path / "client-states/0-odd.safetensors").parent.mkdir()
    mine.write_text("mine")
    with pytest.raises(fedrac.BadInput, match="did not write"):
        train_here(toy("learner", EVERYONE), tmp_path)
    assert mine.read_text() == "mine"


class InPlace(Replaying):
    def begin_update(self, this_round):
        update = super().begin_update(this_round)
        update.fit = lambda network, start, *_: (np.add(start, 1, out=start), {"advantage_rms": 1})
        return update


def test_a_fit_may_change_its_start_in_place(tmp_path):
    run = train_here(toy("learner", {"federation.learner": InPlace}), tmp_path)
    assert arrays(run.folder)["model"] == pytest.approx(5, abs=0.1)


class GivesOneNumber(Replaying):
    def begin_update(self, this_round):
        update = super().begin_update(this_round)
        update.fit = lambda *_: (0.0, {})
        return update


class Unannounced(Replaying):
    keeps_client_state = False


class InFloat64(Replaying):
    def initial_weights(self, rng):
        return {name: flat.astype(float) for name, flat in super().initial_weights(rng).items()}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"federation.order": "two-stage"}, "two-stage"),
        ({"privacy.epsilon": 4.0}, r"privacy\.epsilon does not work"),
        ({"diagnostics.every": 1}, r"diagnostics\.every does not work"),
        ({"federation.start": "controller"}, r"federation\.start does not work"),
        ({"federation.learner": "td3"}, "unknown learner 'td3'"),
        ({"federation.learner": GivesOneNumber}, "in the shape of start"),
        ({"federation.learner": Unannounced}, "keeps_client_state = True"),
        ({"population.env": "CartPole-v1"}, "need outputs=2 and stds=0"),
        ({"federation.learner": InFloat64}, "flat float32 vectors"),
        ({"federation.learner": "tanks:Tank"}, r"subclass of fedrac\.Learner"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(settings, words, tmp_path):
    with pytest.raises(fedrac.BadInput, match=words):
        train_here(toy("learner", settings), tmp_path)
