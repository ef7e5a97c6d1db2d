"""Action masks at a real site."""

import shutil
import threading

import pytest
from helpers import TESTS, assert_same_arrays, small_on, train_here

import fedrac
from fedrac.backends.sites.invitation import read_invitation
from fedrac.backends.sites.link import Link
from fedrac.backends.sites.protocol import Refusal


def test_a_site_honours_masks_and_then_an_old_site_must_upgrade(world, monkeypatch):
    config = small_on("doors:Doors", {"population.clients": 1, "federation.clients_per_round": 1})
    shutil.copy(TESTS / "doors.py", world.folder)
    trained, asked = threading.Event(), threading.Event()
    run = world.serve_config(config, lambda _: (trained.set(), asked.wait(200)))
    monkeypatch.setattr("fedrac.backends.sites.link.known_header", dict)
    with Link(read_invitation(world.invitation(0))) as old:
        assert b"masks" not in old.ask("/terms").body
        site = world.join(0, "--env=doors:Doors", "--folder=kept")
        assert trained.wait(200)
        with pytest.raises(Refusal, match=r"uses action_masks\. Upgrade"):
            old.ask("/terms")
    asked.set()
    site.ends()
    assert_same_arrays(run.result(200).folder, train_here(config, world.folder / "local").folder)
    assert fedrac.load_policy(site.policy).spaces.masked
    assert fedrac.load_policy(world.folder / "kept").spaces.masked
