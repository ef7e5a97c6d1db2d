"""Compression at sites: the bytes that really travel, and a site that has lost its networks."""

import pytest
from helpers import assert_same_arrays, small_on, train_here

from fedrac.compression.downlink import HeldWeights
from fedrac.runs.resolve import resolve

SETTINGS = {"population.clients": 1, "federation.clients_per_round": 1, "evaluation.every": 0}
SETTINGS |= {"ppo.actor_hidden": [256, 256], "federation.exchanges": 2, "federation.rounds": 4}
EIGHT = {"federation.compression": 8}
OWN = {"federation.codec": "compressors:Halves"}


@pytest.mark.parametrize(("settings", "own"), [(EIGHT, {}), (OWN, OWN)])
def test_the_metrics_count_what_travels_and_the_bits_are_a_simulations(world, relay, settings, own):
    heard = []

    def listen(_):
        heard.append((sum(map(len, tap.up)), sum(map(len, tap.down))))

    config, _ = resolve(small_on("tanks:Tank", SETTINGS | settings))
    served = world.serve_config(config, listen)
    tap = relay()
    world.site_here(
        0, own, world.folder / "policy", invitation=world.invitation(0, url=tap.url)
    ).result(200)
    run = served.result(200)
    local = train_here(config, world.folder / "local")
    assert_same_arrays(run.folder, local.folder)
    for way, name in enumerate(("bytes_up", "bytes_down")):
        counted = run.metrics[2][name]
        assert counted == local.metrics[2][name]
        assert counted < heard[2][way] - heard[1][way] < counted + 2 * 1500  # two envelopes


def test_a_site_that_holds_other_networks_is_sent_them_whole(world, monkeypatch):
    unpack = HeldWeights.unpack

    def after_a_mishap(self, task):
        if task.kind == "train" and task.packed and (task.round, task.exchange.number) == (2, 1):
            self._held.clear()
        if task.kind == "train" and task.packed and (task.round, task.exchange.number) == (4, 0):
            self._held["actor"] = self._held["actor"] + 1
        return unpack(self, task)

    monkeypatch.setattr(HeldWeights, "unpack", after_a_mishap)
    config, _ = resolve(small_on("tanks:Tank", SETTINGS | EIGHT))
    served = world.serve_config(config)
    world.site_here(0, out=world.folder / "policy").result(200)
    run = served.result(200)
    assert_same_arrays(run.folder, train_here(config, world.folder / "local").folder)
    _, second, third, fourth = (line["bytes_down"] for line in run.metrics)
    assert min(second, fourth) > 4 * third
