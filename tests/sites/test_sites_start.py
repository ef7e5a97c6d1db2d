"""Each site starts the policy from its own controller."""

from helpers import TESTS, assert_same_arrays, small_on, train_here

from fedrac.imitation import learner
from fedrac.runs.resolve import resolve


def test_sites_give_the_simulated_arrays(world, monkeypatch):
    monkeypatch.setattr(learner, "EXCHANGES", 30)
    (world.folder / "tanks.py").write_text((TESTS / "tanks.py").read_text())
    settings = {"population.clients": 2, "federation.clients_per_round": 2, "federation.rounds": 2}
    settings |= {
        "population.vary": {"gain": {"values": [1.0, 3.0]}},
        "population.context": ["gain"],
    }
    settings |= {"population.controller": "tanks:offset", "federation.start": "controller"}
    config, clients = resolve(small_on("tanks:Tank", settings))
    run = world.serve_config(config)
    own = [("--env=tanks:Tank", f"--kwarg=gain={params['gain']}") for params in clients]
    world.join(0, *own[0]).ends(2, "Name it as module:callable, with --controller")
    sites = [world.join(site, *own[site], "--controller=tanks:offset") for site in (0, 1)]
    local = train_here(config, world.folder / "local")
    for site in sites:
        site.ends(0, "Before round 1, the controller with exploration 0")
    assert_same_arrays(run.result(200).folder, local.folder)
