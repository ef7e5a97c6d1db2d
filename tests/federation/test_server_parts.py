"""Selection, aggregators and server optimisers, against answers worked out by hand."""

import numpy as np
import optax
import pytest
from helpers import arrays, assert_same_arrays, resume_here, small, small_on, train_here
from scipy.stats import trim_mean

from fedrac import BadInput, Config
from fedrac.config.federation import Federation
from fedrac.federation.server.optimizers import aggregator_of, optimizer_of
from fedrac.federation.server.participation import lowest_returns


def combined(values, **settings):
    vectors = [np.float32([value, -value]) for value in values]
    return aggregator_of(Federation(**settings))(vectors, range(1, len(values) + 1)).tolist()


@pytest.mark.parametrize(
    ("aggregator", "values", "expected"),
    [
        ("mean", [6, 3, 0], 2),
        ("median", [1, 900, 2], 2),
        ("median", [1, 900, 2, 3], 2.5),
        ("trimmed-mean", [-900, 1, 2, 3, 10, 900], 4),
        ("trimmed-mean", [1, 900, 2], 2),
        ("trimmed-mean", [1, 3], 2),
    ],
)
def test_aggregators(aggregator, values, expected):
    assert combined(values, aggregator=aggregator) == [expected, -expected]


def test_the_trimmed_mean_is_scipys():
    values = np.random.default_rng(0).normal(size=23)
    mine, _ = combined(values, aggregator="trimmed-mean", trim=0.3)
    assert mine == pytest.approx(trim_mean(values, 0.3), abs=1e-6)


def path(changes, **settings):
    optimizer, weights, memory, visited = optimizer_of(Federation(**settings)), np.zeros(1), {}, []
    for change in changes:
        weights, memory = optimizer.step(weights, weights + change, memory)
        visited.append(weights.item())
    return visited


def test_sgd_with_momentum():
    moved = path([1, 1, -4], server_learning_rate=2.0, server_momentum=0.5)
    assert moved == pytest.approx([2, 5, -1.5])


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("adam", optax.scale_by_adam(0.9, 0.99, 1e-4)),
        ("yogi", optax.scale_by_yogi(0.9, 0.99, 1e-4, initial_accumulator_value=0)),
    ],
)
def test_adam_and_yogi_are_optaxs(name, theirs):
    changes, memory, steps = [3, -1, 0.01, 0.02, 2], theirs.init(np.zeros(1)), []
    for change in changes:
        step, memory = theirs.update(np.float32([change]), memory)
        steps.append(0.01 * step.item())
    assert path(changes, server_optimizer=name) == pytest.approx(np.cumsum(steps), rel=1e-4)


def test_a_clients_chance_falls_with_its_rank():
    rng, history = np.random.default_rng(0), {"return": np.array([5, -300, np.nan, 90, 1, 7])}
    drawn = [lowest_returns(history, 1, rng)[0] for _ in range(6000)]
    tie = (1 / 3 + 1 / 4) / 2  # the one with no return counts as the median, 5
    chances = np.array([tie, 1, tie, 1 / 6, 1 / 2, 1 / 5])
    assert np.bincount(drawn) / 6000 == pytest.approx(chances / chances.sum(), abs=0.015)


def test_the_client_with_the_lowest_return_is_chosen_most(tmp_path):
    settings = {"federation.selection": "lowest-returns", "federation.clients_per_round": 1}
    settings |= {"population.vary.reward": {"values": [3, 1, 4, 2]}, "federation.rounds": 60}
    train_here(small_on("probes:Counter", settings | {"evaluation.every": 0}), tmp_path)
    history = arrays(tmp_path)
    assert history["history/return"].tolist() == [15, 5, 20, 10]
    assert history["history/rounds"].sum() == 60 and history["history/rounds"].argmax() == 1


def test_the_server_rate_scales_a_real_rounds_change(tmp_path):
    ends = [
        arrays(train_here(small(settings), tmp_path / str(rate)).folder)
        for rate in (1.0, 2.0, 3.0)
        for settings in [{"federation.rounds": 1, "federation.server_learning_rate": rate}]
    ]
    for network in "actor", "critic":
        first, second = np.diff([end[network] for end in ends], axis=0)
        assert abs(first).max() > 1e-4
        np.testing.assert_allclose(first, second, atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"order": "two-stage", "strategy": "scaffold", "server_optimizer": "yogi"},
        {"order": "critic-first", "strategy": "fedprox", "aggregator": "trimmed-mean"},
        {"aggregator": "median", "server_momentum": 0.5, "statistics": "per-client"},
        {"server_optimizer": "adam", "clients_per_round": 1},
        {"mode": "pooled"},
        {"mode": "alone"},
    ],
)
def test_the_parts_combine_and_resume_to_the_same_bits(settings, tmp_path):
    settings = {f"federation.{key}": x for key, x in settings.items()}
    settings |= {"federation.selection": "lowest-returns", "evaluation.every": 0}
    train_here(small(settings | {"federation.rounds": 5}), tmp_path / "whole")
    train_here(small(settings | {"federation.rounds": 3}), tmp_path / "cut")
    resume_here(tmp_path / "cut", 5)
    assert_same_arrays(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"strategy": "scaffold", "aggregator": "median"},
            "'scaffold' does not work with .*median",
        ),
        ({"mode": "alone", "aggregator": "median"}, "'alone' .* no federation.aggregator"),
        ({"mode": "pooled", "server_momentum": 0.9}, "'pooled' .* no federation.server_momentum"),
    ],
)
def test_what_cannot_combine_is_refused_by_name(settings, words):
    with pytest.raises(BadInput, match=words):
        Config(federation=settings)
