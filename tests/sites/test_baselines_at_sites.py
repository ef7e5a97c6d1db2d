"""The published strategies, local rollouts and clients' states at real sites."""

import numpy as np
import pytest
from helpers import arrays, small_on, train_here

import fedrac
from fedrac.sites import wire
from fedrac.sites.settings import SMALLEST, Limits, check_limits

ENV = {"population.env": "probes:Gauge"}
PAIR = {"population.clients": 2, "federation.clients_per_round": 2, "federation.quorum": 1.0}
PAIR |= {"federation.rounds": 4, "evaluation.every": 1, "ppo.learning_rate": 0.05}
CODE = {"ppo.loss": "seams:Counting", "federation.transform": "seams:Remembering"}


def served_and_simulated(world, settings, own=None):
    config = small_on("probes:Gauge", PAIR | settings)
    run = world.serve_config(config)
    files = [world.folder / f"{site}.safetensors" for site in (0, 1)]
    for site in [world.site_here(n, ENV | (own or {}), file) for n, file in enumerate(files)]:
        site.result(200)
    run.result(200)
    return files, train_here(config, world.folder / "local").folder


def assert_same_policy(one, other):
    for ours, theirs in zip(one.network.arrays, other.network.arrays, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("settings", "own"),
    [
        ({"federation.strategy": "fedkl", "federation.local_rollouts": 2}, {}),
        ({"federation.strategy": "clustered", "federation.exchanges": 2}, {}),
        ({"federation.strategy": "seams:Telling", "federation.exchanges": 2} | CODE, CODE),
    ],
)
def test_they_give_what_a_simulation_gives(settings, own, world):
    files, local = served_and_simulated(world, settings, own)
    for network in "actor", "critic":
        np.testing.assert_array_equal(arrays(world.run)[network], arrays(local)[network])
    for site, file in enumerate(files):
        assert_same_policy(fedrac.load_policy(file), fedrac.load_policy(local, client=site))


@pytest.mark.parametrize(
    "settings",
    [
        {"federation.exchanges": 2, "ppo.learning_rate": 3.0, "ppo.adaptive": False},
        {"federation.exchanges": 2, "federation.order": "two-stage", "evaluation.every": 0},
    ],
)
def test_fedpers_last_layer_never_leaves_its_site(settings, world, monkeypatch):
    sent = []
    encode = wire.encode_outcome
    monkeypatch.setattr(
        wire, "encode_outcome", lambda report, config: sent.append(report) or encode(report, config)
    )
    files, local = served_and_simulated(world, settings | {"federation.strategy": "fedper"})
    actors = np.array([report.changes["actor"] for report in sent if "actor" in report.changes])
    assert actors[:, :24].any() and not actors[:, 24:33].any()  # 2 × 8 + 8 weights, then 8 + 1
    np.testing.assert_array_equal(arrays(world.run)["actor"], arrays(local)["actor"])
    for site, file in enumerate(files):
        assert_same_policy(fedrac.load_policy(file), fedrac.load_policy(local, client=site))
        own = world.folder / f"{site}-site-{site}"
        last = fedrac.load_policy(local, client=site, last=True)
        assert_same_policy(fedrac.load_policy(own, last=True), last)
    with pytest.raises(fedrac.BadInput, match="from its own folder"):
        fedrac.load_policy(world.run, client=0)


def test_a_site_counts_all_local_rollouts_against_its_limit():
    config = small_on("probes:Gauge", {"federation.local_rollouts": 1000})
    with pytest.raises(fedrac.BadInput, match="--limit steps=128000"):
        check_limits(config, SMALLEST, Limits())
