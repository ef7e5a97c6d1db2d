"""A user's strategy, loss and transform: what each is told, and what each can change."""

import random

import jax
import numpy as np
import pytest
from helpers import arrays, assert_same_arrays, resume_here, small, train_here

import fedrac
from fedrac.backends.local import inline
from fedrac.federation.server.strategies import Update
from fedrac.runs.train import carry_on
from fedrac.store.folder import RunFolder


def train(folder, strategy="fedavg", settings=None):
    return train_here(small({"federation.strategy": strategy} | (settings or {})), folder)


def test_a_strategy_is_told_the_round_the_network_and_the_metrics(tmp_path):
    told = []

    class Curious(fedrac.FedAvg):
        def aggregate(self, weights, updates, memory):
            scope = self.scope
            told.append((scope.round, scope.network, list(scope.layout)[-1], scope.options))
            assert sum(weights[part.span].size for part in scope.layout.values()) == weights.size
            for update in updates:
                scope.log("kl", scope.metrics[update.client]["kl"])
            return super().aggregate(weights, updates, memory)

    run = train(tmp_path / "mine", Curious, {"federation.options.depth": 2})
    last_parts = {"critic": "1/biases", "actor": "log_std"}
    assert told == [(n, *each, {"depth": 2}) for n in (1, 2, 3) for each in last_parts.items()]
    assert [m["strategy/kl"] for m in run.metrics] == pytest.approx([m["kl"] for m in run.metrics])
    assert_same_arrays(run.folder, train(tmp_path / "plain").folder)


@pytest.mark.parametrize(
    "draw", [lambda self: self.scope.rng.random(), lambda _: np.random.rand() + random.random()]
)
def test_random_numbers_follow_from_the_seed_and_survive_a_resume(draw, tmp_path):
    class Noisy(fedrac.FedAvg):
        def aggregate(self, weights, updates, memory):
            self.scope.log("drawn", noise := draw(self))
            return updates[0].weights + 0.01 * noise, memory

    whole, other = train(tmp_path / "whole", Noisy), train(tmp_path / "other", Noisy, {"seed": 1})
    train(tmp_path / "cut", Noisy, {"federation.rounds": 1})
    with pytest.raises(fedrac.BadInput, match=r"resume\(folder, strategy=…\)"):
        resume_here(tmp_path / "cut", 3)
    carry_on(tmp_path / "cut", {"federation.rounds": 3, "federation.strategy": Noisy}, inline)
    assert_same_arrays(whole.folder, tmp_path / "cut")
    assert len({line["strategy/drawn"] for run in (whole, other) for line in run.metrics}) == 6


def test_a_client_can_have_its_own_steps_and_rate(tmp_path):
    paces = {}

    class Uneven(fedrac.FedAvg):
        def select_participants(self, history, memory):
            return np.array([3, 0])

        def local_settings(self, client, memory):
            return {"steps": np.int64(256), "epochs": 1, "learning_rate": 0} if client else {}

        def aggregate(self, weights, updates, memory):
            for u in updates:
                moved = not np.array_equal(u.weights, weights)
                paces[u.client, self.scope.network] = u.steps, u.gradient_steps, u.rate > 0, moved
            return super().aggregate(weights, updates, memory)

    run = train(tmp_path, Uneven, {"federation.rounds": 2, "diagnostics.every": 1})
    assert paces == {
        (0, "actor"): (128, 4, True, True),
        (0, "critic"): (128, 4, True, True),
        (3, "actor"): (256, 4, False, False),
        (3, "critic"): (256, 4, True, True),
    }
    assert run.metrics[1]["env_steps"] - run.metrics[0]["env_steps"] == 384
    assert run.metrics[1]["clients"] == [0, 3] and run.metrics[1]["kappa"] is not None


@pytest.mark.parametrize("order", ["actor-first", "two-stage"])
def test_a_client_can_start_from_its_own_weights(order, tmp_path):
    class Apart(fedrac.FedAvg):
        def starting_weights(self, weights, client, memory):
            return np.full(weights.shape, client / 8)

    frozen = {"ppo.learning_rate": 0, "ppo.critic_learning_rate": 0, "federation.order": order}
    run = train(tmp_path, Apart, frozen)
    mean = np.mean(run.metrics[-1]["clients"]) / 8
    for network in "actor", "critic":
        assert arrays(tmp_path)[network] == pytest.approx(mean)


def test_a_personal_part_stays_with_its_client(tmp_path):
    started, fitted = {}, {}

    class OwnHead(fedrac.FedAvg):
        def personal_parts(self):
            return ["1/biases"] if self.scope.network == "actor" else []

        def starting_weights(self, weights, client, memory):
            started[self.scope.round, self.scope.network, client] = weights
            return weights

        def aggregate(self, weights, updates, memory):
            fitted.update(
                {(self.scope.round, self.scope.network, u.client): u.weights for u in updates}
            )
            return super().aggregate(weights, updates, memory)

    run = train(tmp_path, OwnHead, {"federation.clients_per_round": 4})
    mean, head = np.mean([fitted[1, "actor", client] for client in range(4)], axis=0), -2
    for client in range(4):
        expected = mean.copy()
        expected[head] = fitted[1, "actor", client][head]
        assert abs(expected[head] - mean[head]) > 1e-5
        np.testing.assert_allclose(started[2, "actor", client], expected, atol=1e-6)
    state = RunFolder(run.folder).read_state(small())
    assert state.weights_of(2)["actor"][head] == fitted[3, "actor", 2][head]
    assert state.has_one_policy


@pytest.mark.parametrize(
    ("method", "result", "words"),
    [
        ("select_participants", [], "one or more different numbers from 0 to 3"),
        ("select_participants", [1, 1], "different numbers"),
        ("select_participants", [4], "from 0 to 3"),
        ("select_participants", np.array([True, False]), "numbers"),
        ("select_participants", None, "numbers"),
        ("local_settings", {"step": 3}, "Did you mean 'steps'"),
        ("local_settings", {"steps": 0}, "ppo.steps is 0"),
        ("local_settings", 5, "a dict"),
        ("starting_weights", [1.0], "vector like weights"),
        ("personal_parts", "log_std", "some of"),
    ],
)
def test_a_strategys_mistake_is_named(method, result, words, tmp_path):
    mistaken = type("Mistaken", (fedrac.FedAvg,), {method: lambda *_: result})
    with pytest.raises(fedrac.BadInput, match=f"Mistaken: {method}.*{words}"):
        train(tmp_path, mistaken)


def test_a_setting_that_a_strategy_would_ignore_is_refused(tmp_path):
    class Wilful(fedrac.FedAvg):
        def select_participants(self, history, memory):
            return [0]

        def aggregate(self, weights, updates, memory):
            return updates[0].weights, memory

    for key, value in ("aggregator", "median"), ("selection", "lowest-returns"):
        with pytest.raises(fedrac.BadInput, match=f"federation.{key}"):
            train(tmp_path / key, Wilful, {f"federation.{key}": value})


def test_fedavg_still_works_by_itself():
    updates = [Update(0, np.float32([1]), 1, 1, 1), Update(1, np.float32([5]), 3, 1, 1)]
    assert fedrac.FedAvg(None).aggregate(np.zeros(1), updates, {}) == (4, {})


def test_a_loss_moves_the_weights_down_its_own_gradient(tmp_path):
    class Slope(fedrac.Loss):
        def actor(self, batch):
            return self.options["slope"] * batch.round * batch.network.log_std.sum()

        def critic(self, batch):
            return 0

        def metrics(self, batch):
            moved = batch.network.log_std - batch.received.log_std
            return {"moved": moved, "drawn": jax.random.uniform(batch.key)}

    settings = {"ppo.loss": Slope, "federation.options.slope": 2, "ppo.optimizer": "sgd"}
    settings |= {"ppo.learning_rate": 0.01, "ppo.learning_rate_decay": 1}
    metrics = train(tmp_path, settings=settings).metrics
    assert [line["loss/moved"] for line in metrics] == pytest.approx([-0.08, -0.16, -0.24], 1e-4)
    assert len({line["loss/drawn"] for line in metrics}) == 3


@pytest.mark.parametrize(
    ("actor", "words"),
    [
        (lambda self, batch: batch.advantages, "one number"),
        (lambda self, _: self.options["w"], "'w'"),
    ],
)
def test_a_losss_mistake_is_named(actor, words, tmp_path):
    mistaken = type("Mistaken", (fedrac.Loss,), {"actor": actor})
    with pytest.raises(fedrac.BadInput, match=f"(?s)The loss Mistaken.*{words}"):
        train(tmp_path, settings={"ppo.loss": mistaken})


def test_a_transform_decides_all_that_leaves(tmp_path):
    class Secretive(fedrac.Transform):
        def change(self, change):
            return change * (self.scope.network == "critic")

        def moments(self, of, mean, variance):
            return np.full_like(mean, 3), np.full_like(variance, 4)

        def metrics(self, metrics):
            return {"kl": self.scope.client}

    class Faithful(fedrac.Transform):
        pass

    one = arrays(
        train(
            tmp_path / "1", settings={"federation.transform": Secretive, "federation.rounds": 1}
        ).folder
    )
    run = train(tmp_path / "3", settings={"federation.transform": Secretive})
    three = arrays(run.folder)
    assert np.array_equal(one["actor"], three["actor"]) and (one["critic"] != three["critic"]).any()
    assert (run.policy.normalise.mean.tolist(), run.policy.normalise.scale.tolist()) == (
        [3, 3],
        [2, 2],
    )
    assert all(line["kl"] == pytest.approx(np.mean(line["clients"])) for line in run.metrics)
    faithful = train(tmp_path / "faithful", settings={"federation.transform": Faithful})
    assert_same_arrays(faithful.folder, train(tmp_path / "plain").folder)


def test_classes_from_a_script_reach_the_workers_and_resume(tmp_path):
    class Gentle(fedrac.Loss):
        def actor(self, batch):
            return super().actor(batch) / 2

    class Halved(fedrac.Transform):
        def change(self, change):
            return change / 2

    class First(fedrac.FedAvg):
        def select_participants(self, history, memory):
            return np.argsort(history["rounds"], kind="stable")[:2]

    settings = {"ppo.loss": Gentle, "federation.transform": Halved}
    options = {"workers": 1, "progress": False, "strategy": First}
    fedrac.train(small(), tmp_path / "cut", rounds=1, settings=settings, **options)
    run = fedrac.resume(tmp_path / "cut", rounds=3, loss=Gentle, transform=Halved, **options)
    assert [line["clients"] for line in run.metrics] == [[0, 1], [2, 3], [0, 1]]
    assert_same_arrays(run.folder, train(tmp_path / "whole", First, settings).folder)
    assert fedrac.evaluate(run.folder, workers=1)["mean_return"] == run.mean_return
