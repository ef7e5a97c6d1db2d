import numpy as np
import pytest
from helpers import assert_same_arrays, small_on, train_here
from probes import Counter

import fedrac
from fedrac.config import Population
from fedrac.population.arguments import environment_arguments
from fedrac.population.clients import client_name, held_out, with_substitutes
from fedrac.runs.resolve import resolve


def from_table(tmp_path, text, env="probes:Counter", **settings):
    (table := tmp_path / "fleet.csv").write_text(text)
    population = {"table": table, "name_column": "site"} | settings
    return small_on(env, {f"population.{key}": value for key, value in population.items()})


def forwards(**arguments):
    return Counter(**arguments)


def takes_it(site, length):
    return Counter(length)


def test_names_stay_text_and_reach_only_an_environment_that_asks(tmp_path):
    text = "Site;length\n007;3\n2.10;4\nNO;5\nOslo;6\n"
    for env, passed in (("probes:Counter", False), (forwards, False), (takes_it, True)):
        config, clients = resolve(from_table(tmp_path, text, env))
        names = [client_name(config.population, *client) for client in enumerate(clients)]
        assert names == ["007", "2.10", "NO", "Oslo"]
        assert environment_arguments(config, clients[0]) == {"length": 3} | (
            {"site": "007"} if passed else {}
        )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("site,length\na,1\nb,2\na,3\nc,4\n", "2 clients have the name 'a'"),
        ("site,length\na,1\n,2\nb,3\nc,4\n", "row 3, column 'site'"),
        ("length\n1\n2\n3\n4\n", "no such column"),
        ("town,length\na,1\nb,2\nc,3\nd,4\n", "goes in population.name_column"),
    ],
)
def test_missing_and_doubled_names_are_refused(tmp_path, text, words):
    with pytest.raises(fedrac.BadInput, match=words):
        resolve(from_table(tmp_path, text))


@pytest.mark.parametrize(("clients", "share", "count"), [(10, 0.2, 2), (4, 0.01, 1), (4, 0.99, 3)])
def test_some_but_never_all_are_held_out(clients, share, count):
    population = Population(clients=clients, holdout=share)
    assert len(apart := held_out(population)) == count
    for seed in range(20):
        rng = np.random.default_rng(seed)
        chosen = rng.permutation(clients)[: rng.integers(1, clients + 1)].tolist()
        final = with_substitutes(population, chosen, rng)
        assert set(chosen) - apart <= set(final) and apart.isdisjoint(final)
        assert len(set(final)) == len(final) == min(len(chosen), clients - count)


class LeastUsed(fedrac.FedAvg):
    def select_participants(self, history, memory):
        return np.argsort(history["rounds"], kind="stable")[:2]


@pytest.mark.parametrize("strategy", ["scaffold", LeastUsed])
def test_a_held_out_client_changes_no_weight(tmp_path, strategy):
    [apart] = held_out(Population(clients=4, holdout=0.25))

    def train(reward):
        rewards = [reward if client == apart else 1.0 + client for client in range(4)]
        settings = {"population.holdout": 0.25, "federation.strategy": strategy}
        settings["population.vary"] = {"reward": {"values": rewards}}
        return train_here(small_on("probes:Counter", settings), tmp_path / str(reward))

    one, other = train(1.0), train(-500.0)
    assert_same_arrays(one.folder, other.folder)
    assert all(len(r["clients"]) >= 2 and apart not in r["clients"] for r in one.metrics)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"population.clients": 1}, "two clients or more"),
        ({"federation.mode": "alone"}, "no policy for population.holdout"),
        ({}, "only 2 clients that are not held out"),
    ],
)
def test_a_holdout_that_cannot_work_is_refused(settings, words):
    with pytest.raises(fedrac.BadInput, match=words):
        resolve(small_on("probes:Counter", {"population.holdout": 0.5} | settings))
