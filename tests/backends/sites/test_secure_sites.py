"""Both protections among real processes."""

import hashlib
import json
import re

import numpy as np
import pytest
from Crypto.Protocol.SecretSharing import Shamir
from helpers import arrays, assert_same_arrays, small, train_here, wait_for

import fedrac
from fedrac.backends.sites.sessions import Sessions
from fedrac.federation.privacy import masks
from fedrac.runs.resolve import resolve
from fedrac.store.checkpoint import load_checkpoint

SECURE = {"privacy.secure_aggregation": True}
LIGHT = SECURE | {"evaluation.every": 0, "sites.deadline": 8}


def test_sites_give_the_simulations_arrays_and_send_only_parcels(world, relay):
    settings = {"population.clients": 3, "federation.rounds": 2, "federation.exchanges": 2}
    config, clients = resolve(small(SECURE | settings))
    run = world.serve_config(config)
    between = relay()
    sites = [
        world.join(
            site,
            f"--env={config.population.env}",
            f"--kwarg=shift={params['shift']!r}",
            "--require=secure-aggregation",
            url=between.url,
        )
        for site, params in enumerate(clients)
    ]
    local = train_here(config, world.folder / "local")
    assert run.result(200).mean_return == local.mean_return
    assert_same_arrays(world.run, local.folder)
    for site in sites:
        site.ends()
    sent = b"".join(between.up)
    assert set(re.findall(rb'"([a-z]+)(?:/[a-z0-9/]+)?":\{"dtype"', sent)) == {b"facts", b"parcels"}
    assert set(re.findall(rb'"steps": \d+, "metrics": \{.*?\}', sent)) == {
        b'"steps": 0, "metrics": {}'
    }
    own = next(world.folder.glob("*site-0/metrics.jsonl")).read_text().splitlines()
    assert json.loads(own[-1])["kl"] > 0


def test_a_site_may_die_at_each_step(world):
    steps, actors = ["advertise", "share", "mask", "unmask"], []
    settings = LIGHT | {"federation.rounds": 5}
    run = world.serve(7, settings, lambda _: actors.append(arrays(world.run)["actor"]))
    for site in range(7):
        faults = [f"{site + 2}={steps[site]}"] if site < 4 else []
        world.light_site(site, *faults, script="masked_site.py")
    counted = [line["clients"] for line in run.result(200).metrics]
    assert counted == [list(range(first, 7)) for first in (0, 1, 2, 3, 3)]
    for change, sites in zip(np.diff(actors, axis=0), counted[1:], strict=True):
        np.testing.assert_allclose(change, np.mean(2 ** np.array(sites)), rtol=1e-5)


def test_a_late_number_gives_nothing_away_and_its_site_goes_on(world, monkeypatch):
    until, answer, heard = Sessions._until, Sessions.answer, {}

    async def until_only_the_late_one_is_left(sessions, condition, seconds):
        def is_time_up():
            awaited = {c: site.task for c, site in sessions.sites.items() if site.task}
            is_last = [(c, t.round, t.step) for c, t in awaited.items()] == [(0, 1, "mask")]
            return is_last and (world.folder / "late").exists()

        await until(sessions, lambda: condition() or is_time_up(), seconds)

    def noted(sessions, site, outcome):
        heard.setdefault((outcome.round, site.task.step), {})[outcome.client] = outcome.parcels
        answer(sessions, site, outcome)

    def let_it_come(record):
        (world.folder / "gate").touch()
        sites[0].says("too late for its round")
        wait_for(lambda: world.status()[0] == "connected")

    monkeypatch.setattr(Sessions, "_until", until_only_the_late_one_is_left)
    monkeypatch.setattr(Sessions, "answer", noted)
    run = world.serve(4, LIGHT | {"federation.rounds": 2}, let_it_come)
    sites = [world.light_site(s, *["1=late"] * (s == 0), script="masked_site.py") for s in range(4)]
    assert [line["clients"] for line in run.result(200).metrics] == [[1, 2, 3], [0, 1, 2, 3]]

    # All that a coordinator can take off the late number are the masks of its pairs.
    roster = {site: parcels[site] for site, parcels in heard[1, "advertise"].items()}
    seed = Shamir.combine([(site + 1, shares[0]) for site, shares in heard[1, "unmask"].items()])
    key, late = masks._private_key(seed), (world.folder / "late").read_bytes()
    assert masks._public(key) in roster[0] and hashlib.sha256(seed).digest() not in roster[0]
    pairs = sum(masks._pair_mask(key, 0, peer, roster, len(late)) for peer in (1, 2, 3))
    lanes = np.frombuffer(masks._written(masks._read(late) - pairs, len(late)), "<u8")
    assert len(set(lanes)) == len(lanes)  # it changed every weight by the same


def test_sites_train_under_differential_privacy(world):
    private = {"privacy.epsilon": 8.0, "evaluation.every": 0, "federation.rounds": 2}
    wide = {"ppo.actor_hidden": [64, 64], "federation.exchanges": 2}
    states, checkpoint = [], world.run / "checkpoint.safetensors"
    run = world.serve(2, private | wide, lambda _: states.append(load_checkpoint(checkpoint)))
    sites = [world.light_site(site) for site in range(2)]
    *_, last = run.result(200).metrics
    assert last["clients"] == [0, 1] and 7.9 < last["epsilon"] <= 8
    noise = 0.1 * last["noise_multiplier"] * (2 / 0.45) ** 0.5 / 2 * 2**0.5
    change = states[1].weights["actor"] - states[0].weights["actor"]
    rate = states[0].pace.rate_share  # it follows the KL, whose noise is secret
    assert np.std(change) == pytest.approx(rate * noise, rel=0.07)
    assert abs(np.mean(change)) < 0.05  # though each site added 1 to every weight
    for site in sites:
        site.ends()
        assert site.policy.read_bytes() == (world.run / "policy.safetensors").read_bytes()


def test_with_too_few_left_the_round_fails_cleanly(world):
    run = world.serve(3, LIGHT)
    for site in range(3):
        world.light_site(site, *["2=unmask"] * (site == 1), script="masked_site.py")
    with pytest.raises(fedrac.RunFailed, match="round 2: 2 sites sent the shares"):
        run.result(200)
    assert fedrac.load_policy(world.run)


def test_a_site_can_insist_and_an_old_one_must_upgrade(world):
    run = world.serve(1, {"federation.rounds": 1})
    insisting = world.join(0, "--env=Pendulum-v1", "--require=secure-aggregation")
    insisting.ends(2, "requires secure aggregation")
    world.light_site(0).ends()
    run.result(200)

    world.run = world.folder / "secure"
    world.serve(3, SECURE | {"sites.wait": 30})
    world.light_site(0, "0=old").ends(1, "uses privacy.secure_aggregation. Upgrade")
