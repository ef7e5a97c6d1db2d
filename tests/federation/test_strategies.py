import numpy as np
import pytest
from helpers import arrays, small, train_here

from fedrac import Config
from fedrac.federation.server.strategies import FedAvg, Scaffold, Update

ZERO = np.zeros(1, np.float32)


def scaffold(clients):
    return Scaffold(Config(population={"clients": clients}))


def moved_by(gradient, client=0, rate=0.1, steps=5):
    return Update(client, ZERO - gradient * rate * steps, 100, steps, rate)


def test_the_mean_is_weighted_by_steps():
    updates = [Update(0, ZERO + 1, 100, 1, 0.1), Update(1, ZERO + 5, 300, 1, 0.1)]
    assert FedAvg(Config()).aggregate(ZERO, updates, {})[0] == 4


def test_a_control_variate_is_the_clients_gradient_whatever_the_rate():
    strategy, memory = scaffold(2), {}
    for rate in (0.1, 0.05):
        direction = 2 + (strategy.steer(ZERO, 0, memory).correction[0])
        _, memory = strategy.aggregate(ZERO, [moved_by(direction, rate=rate)], memory)
        assert memory["0"] == pytest.approx(2)


def test_c_moves_by_the_changes_over_all_clients_not_those_drawn():
    _, memory = scaffold(4).aggregate(ZERO, [moved_by(1, client=0), moved_by(3, client=2)], {})
    assert memory["c"] == pytest.approx(1)


def test_control_variates_stay_when_the_rate_is_zero():
    before = {"c": ZERO + 1, "0": ZERO + 2}
    assert scaffold(2).aggregate(ZERO, [moved_by(1, rate=0)], before)[1] == before


@pytest.mark.parametrize(("kind", "expected"), [(Scaffold, -0.5), (FedAvg, -0.197422)])
def test_only_scaffold_finds_the_joint_minimum(kind, expected):
    strategy, weights, memory = kind(Config(population={"clients": 2})), ZERO, {}
    for _ in range(300):
        updates = []
        for client, gradient in enumerate([lambda w: w - 1, lambda w: 3 * (w + 1)]):
            correction, local = strategy.steer(weights, client, memory).correction, weights
            for _ in range(10):
                local = local - 0.1 * (gradient(local) + (0 if correction is None else correction))
            updates.append(Update(client, local, 1, 10, 0.1))
        weights, memory = strategy.aggregate(weights, updates, memory)
    assert weights == pytest.approx(expected, abs=1e-5)


def test_strategies_part_from_fedavg_only_when_they_should(tmp_path):
    def trained(strategy, rounds, mu=0.0):
        settings = {
            "federation.strategy": strategy,
            "federation.rounds": rounds,
            "federation.mu": mu,
        }
        run = train_here(small(settings), tmp_path / f"{strategy}-{rounds}-{mu}")
        return [arrays(run.folder)[network] for network in ("actor", "critic")]

    def equal(one, other):
        return list(map(np.array_equal, one, other))

    first, second = trained("fedavg", 1), trained("fedavg", 2)
    assert (
        equal(trained("fedprox", 1), first) == equal(trained("scaffold", 1), first) == [True, True]
    )
    assert equal(trained("fedprox", 1, mu=1.0), first) == [False, False]
    assert equal(trained("scaffold", 2), second) == [False, False]
