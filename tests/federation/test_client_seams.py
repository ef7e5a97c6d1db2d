"""What a loss and a transform can keep, and what a strategy can tell a loss or hand to a client."""

import numpy as np
import pytest
from helpers import arrays, assert_same_arrays, resume_here, small, small_on, train_here
from seams import Remembering, Telling

import fedrac

EVERYONE = {"federation.clients_per_round": 4, "evaluation.every": 0}
STATEFUL = EVERYONE | {
    "ppo.loss": "seams:Counting",
    "federation.transform": "seams:Remembering",
    "federation.strategy": "seams:Telling",
}


def stateful(settings=None):
    return small_on("probes:Counter", STATEFUL | (settings or {}))


@pytest.mark.parametrize(
    ("settings", "rollouts", "reports"),
    [
        ({}, 1, 1),
        ({"federation.exchanges": 2, "ppo.search": False}, 1, 2),
        ({"federation.order": "two-stage"}, 1, 2),
        ({"federation.local_rollouts": 3}, 3, 1),
    ],
)
def test_their_states_last_and_survive_a_resume(settings, rollouts, reports, tmp_path):
    train_here(stateful(settings | {"federation.rounds": 2}), tmp_path / "parts")
    run = resume_here(tmp_path / "parts", rounds=3)
    assert [line["loss/fits"] for line in run.metrics] == [n * rollouts - 1 for n in (1, 2, 3)]
    assert [line["transform/reports"] for line in run.metrics] == [n * reports for n in (1, 2, 3)]
    assert (run.folder / "client-states").stat().st_mode & 0o077 == 0
    assert_same_arrays(run.folder, train_here(stateful(settings), tmp_path / "whole").folder)


def test_a_loss_is_told_the_strategys_values_and_what_followed_each_step(tmp_path):
    raw = {"ppo.normalise_rewards": False, "ppo.normalise_observations": False}
    line = train_here(stateful(raw | {"population.kwargs.reward": 2.0}), tmp_path).metrics[-1]
    assert line["loss/told"] == pytest.approx(3 + 10 * 1.5)  # the round, and the mean client
    assert (line["loss/reward"], line["loss/advance"]) == (2, 1)
    assert (line["loss/terminated"], line["loss/truncated"]) == (0, 26)  # 25 episodes, and a part


def test_a_state_begins_after_a_start_from_the_controller(tmp_path):
    settings = {"population.controller": "seams:echo", "federation.start": "controller"}
    run = train_here(small_on("probes:Gauge", STATEFUL | settings), tmp_path)
    assert [line["loss/fits"] for line in run.metrics] == [0, 1, 2]


class Growing(fedrac.Loss):
    def initial_state(self):
        return {"count": 0}

    def next_state(self, batch):
        return {"count": batch.rewards}


class Wordy(Remembering):
    def metrics(self, metrics):
        self.state["note"] = "text"
        return metrics


class Boundless(Telling):
    def loss_values(self, client, memory):
        return {"told": np.inf}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ppo.loss": Growing}, "the names and the shapes of initial_state"),
        ({"federation.transform": Wordy}, "should hold only numbers"),
        ({"federation.strategy": Boundless}, r"loss_values\(\) should return a dict of finite"),
    ],
)
def test_mistakes_are_named(settings, message, tmp_path):
    with pytest.raises(fedrac.BadInput, match=message):
        train_here(small(settings), tmp_path)


class Deploying(fedrac.FedAvg):
    def deployed_weights(self, weights, client, memory):
        weights[:] = 0
        weights[self.scope.layout["1/biases"].span] = client / 10
        return weights


def test_a_strategy_says_what_a_client_is_scored_with_and_takes_away(tmp_path):
    run = train_here(
        small_on("probes:Throttle", {"federation.strategy": Deploying}), tmp_path / "a"
    )
    assert (run.mean_return, run.worst_return) == pytest.approx((5 * 0.15, 0))
    assert fedrac.load_policy(run.folder, client=2).act(np.ones(1)) == pytest.approx(0.2)
    usual = train_here(small_on("probes:Throttle"), tmp_path / "b")
    np.testing.assert_array_equal(arrays(run.folder)["actor"], arrays(usual.folder)["actor"])
