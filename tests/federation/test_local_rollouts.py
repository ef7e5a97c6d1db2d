"""Several cycles of collecting and fitting between two averagings, and the entropy's schedule."""

import numpy as np
import pytest
from helpers import arrays, assert_same_arrays, resume_here, small, small_on, train_here

import fedrac
from fedrac.backends.local import make_host
from fedrac.config import PPO
from fedrac.federation.client import update
from fedrac.learners.ppo.learner import PPOLearner
from fedrac.runs.loop import coordinator_for, first_state
from fedrac.runs.resolve import resolve

THREE = {"federation.local_rollouts": 3, "evaluation.every": 0}
ONE_TURN = THREE | {"federation.rounds": 1, "federation.clients_per_round": 1}
# With no advantages, each of SGD's four steps adds rate × bonus to the log of the noise.
ONLY_ENTROPY = {
    "population.kwargs.reward": 0.0,
    "ppo.adaptive": False,
    "ppo.optimizer": "sgd",
    "ppo.objective": "clip",
    "ppo.standardise_advantages": False,
    "ppo.critic_gain": 0,
    "ppo.entropy_bonus": 10,
    "ppo.learning_rate_decay": 1,
    "ppo.max_gradient_norm": 100,
}


@pytest.fixture
def cycles(monkeypatch):
    """What the learner was given for each rollout."""
    seen = []
    begin = PPOLearner.begin_update
    monkeypatch.setattr(
        PPOLearner, "begin_update", lambda self, given: seen.append(given) or begin(self, given)
    )
    return seen


def test_each_rollout_is_new_and_is_taken_by_the_networks_just_fitted(cycles, tmp_path):
    [line] = train_here(small(ONE_TURN), tmp_path / "three").metrics
    first, second, third = cycles
    [alone] = train_here(
        small(ONE_TURN | {"federation.local_rollouts": 1}), tmp_path / "one"
    ).metrics
    for network in "actor", "critic":
        np.testing.assert_array_equal(second.received[network], arrays(tmp_path / "one")[network])
        np.testing.assert_array_equal(third.global_weights[network], first.received[network])
    starts = {each.rollout.steps.observations[0].tobytes() for each in (first, second, third)}
    shuffles = {each.rng("actor shuffles").integers(2**30) for each in (first, second, third)}
    assert len(starts) == len(shuffles) == 3
    assert line["env_steps"] - alone["env_steps"] == 2 * 128
    assert line["bytes_up"] == alone["bytes_up"]
    counts = (arrays(tmp_path / name)["statistics/returns/count"] for name in ("three", "one"))
    assert np.subtract(*counts) == 2 * 128


def test_beta_is_adapted_after_each_fit(cycles, tmp_path):
    train_here(small(ONE_TURN | {"ppo.kl_target": 100}), tmp_path)
    assert [each.hyperparameters["beta"] for each in cycles] == [1, 0.5, 0.25]
    assert arrays(tmp_path)["learner/betas"][cycles[0].client] == 0.125


@pytest.mark.parametrize("fused", [True, False])
def test_fedprox_pulls_towards_the_global_weights_throughout(fused, tmp_path):
    """With rate × μ = 1, each step begins again from the weights that it is pulled towards."""
    settings = ONLY_ENTROPY | ONE_TURN | {"federation.strategy": "fedprox", "federation.mu": 1000}
    train_here(small_on("probes:Counter", settings | {"ppo.fused": fused}), tmp_path)
    assert arrays(tmp_path)["actor"][-1] == pytest.approx(0.001 * 10, rel=1e-3)


class Counting(fedrac.FedAvg):
    def aggregate(self, weights, updates, memory):
        self.scope.log("steps", updates[0].gradient_steps)
        return super().aggregate(weights, updates, memory)


def test_a_strategy_is_told_of_all_the_gradient_steps(tmp_path):
    [line] = train_here(small(ONE_TURN | {"federation.strategy": Counting}), tmp_path).metrics
    assert line["strategy/steps"] == 3 * 4


@pytest.mark.parametrize(
    "settings",
    [
        {"federation.order": "critic-first", "diagnostics.every": 1},
        {"federation.strategy": "scaffold"},
        {"federation.mode": "alone"},
        {"privacy.secure_aggregation": True, "population.clients": 3},
        {"ppo.adaptive": True, "ppo.twins": True, "population.envs_per_client": 2},
    ],
)
def test_they_resume_to_the_same_bits(settings, tmp_path):
    whole = train_here(small(THREE | settings), tmp_path / "whole")
    train_here(small(THREE | settings | {"federation.rounds": 1}), tmp_path / "parts")
    assert_same_arrays(whole.folder, resume_here(tmp_path / "parts", rounds=3).folder)


def test_a_sites_cap_holds_in_every_rollout(cycles):
    settings = ONE_TURN | {"site.max_noise": 0.1, "ppo.entropy_bonus": 100}
    config, clients = resolve(small(settings))
    host = make_host(config, clients)
    coordinator = coordinator_for(config, clients, lambda tasks: list(map(host, tasks)))
    coordinator.run_round(first_state(coordinator))
    assert [np.exp(each.received["actor"][-1]) for each in cycles] == pytest.approx([0.1] * 3)


def test_a_policy_that_has_diverged_takes_no_step(cycles, tmp_path, monkeypatch):
    fit = update.fit_networks

    def diverging(*arguments):
        changes, metrics = fit(*arguments)
        return changes | {"actor": changes["actor"] * np.nan}, metrics

    monkeypatch.setattr(update, "fit_networks", diverging)
    with pytest.raises(fedrac.RunFailed, match="diverged"):
        train_here(small(ONE_TURN), tmp_path)
    assert len(cycles) == 1


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("federation.exchanges", 2),
        ("federation.order", "two-stage"),
        ("federation.mode", "pooled"),
        ("analysis.learner", "analysed"),
    ],
)
def test_what_cannot_have_them_is_refused(key, value):
    with pytest.raises(fedrac.BadInput, match="local_rollouts"):
        small(THREE | {key: value})


def test_they_take_the_place_of_the_usual_exchanges():
    assert small_on("Pendulum-v1", THREE | {"ppo.steps": 4096}).exchanges == 1
    assert fedrac.Config(preset="fleet", federation={"local_rollouts": 2}).exchanges == 1


def test_the_entropy_bonus_falls_in_steps():
    ppo = PPO(entropy_bonus_decay=0.1, entropy_bonus_period=5)
    shares = [ppo.entropy_share(number) for number in (1, 5, 6, 10, 11)]
    assert shares == pytest.approx([1, 1, 0.1, 0.1, 0.01])


@pytest.mark.parametrize("fused", [True, False])
def test_the_noise_grows_by_the_bonus_that_is_left(fused, tmp_path):
    settings = ONLY_ENTROPY | {"ppo.entropy_bonus_decay": 0.5, "ppo.fused": fused}
    train_here(small_on("probes:Counter", settings), tmp_path)
    assert arrays(tmp_path)["actor"][-1] == pytest.approx(4 * 0.001 * (10 + 5 + 2.5), rel=1e-3)
