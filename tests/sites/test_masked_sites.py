"""Action masks at a real site."""

import shutil

from helpers import TESTS, assert_same_arrays, small_on, train_here

import fedrac


def test_a_site_honours_masks(world):
    config = small_on("doors:Doors", {"population.clients": 1, "federation.clients_per_round": 1})
    shutil.copy(TESTS / "doors.py", world.folder)
    run = world.serve_config(config)
    site = world.join(0, "--env=doors:Doors", "--folder=kept")
    site.ends()
    assert_same_arrays(run.result(200).folder, train_here(config, world.folder / "local").folder)
    assert fedrac.load_policy(site.policy).spaces.masked
    assert fedrac.load_policy(world.folder / "kept").spaces.masked
