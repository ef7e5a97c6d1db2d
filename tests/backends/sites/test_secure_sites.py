"""Secure aggregation among real processes."""

import json
import re

import numpy as np
import pytest
from helpers import arrays, assert_same_arrays, small, train_here

import fedrac
from fedrac.runs.resolve import resolve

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
