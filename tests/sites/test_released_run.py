"""What the releases stored, at the coordinator and at a site, goes on."""

import shutil
import socket

import pytest
from certificates import issued_certificate
from helpers import TESTS, wait_for

from fedrac.config import load_config
from fedrac.sites.backend import Endpoint
from fedrac.sites.invitation import read_invitation, write_invitation
from fedrac.sites.roster import read_roster
from fedrac.store.metrics import read_metrics


def free_port():
    """The stored port may be another program's here."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def test_a_released_run_goes_on_with_its_released_invitations(world):
    shutil.copytree(TESTS / "released/served-1", world.run)
    port = free_port()
    config = load_config(world.run / "config.toml", {"federation.rounds": 3})
    run = world.serve_config(config, endpoint=Endpoint(port=port))
    sites = [world.light_site(site, "0=car", url=f"https://127.0.0.1:{port}") for site in (0, 1)]
    assert [line["clients"] for line in run.result(200).metrics] == [[0, 1]] * 3
    for site in sites:
        site.ends()


@pytest.mark.parametrize("is_renewed", [False, True])
def test_a_site_of_the_second_release_goes_on_in_its_folder(world, monkeypatch, is_renewed):
    released = TESTS / "released/release-2"
    shutil.copytree(released / "served", world.run)
    monkeypatch.chdir(shutil.copytree(released / "site", world.folder / "site"))
    folder, port = world.folder / "site/site-0", free_port()
    stored = (folder / "policy.safetensors").read_bytes()
    file = issued_certificate(world.folder, 30).certificate if is_renewed else None
    config = load_config(world.run / "config.toml", {"federation.rounds": 4})
    run = world.serve_config(config, endpoint=Endpoint(port=port, certificate=file, key=file))
    wait_for(lambda: run.done() or read_roster(world.run).port == port)

    invitation = world.invitation(0)
    if not is_renewed:  # the site's own copy, as the release wrote it
        old = read_invitation(released / "served/invites/0.toml")
        moved = old.model_copy(update={"url": f"https://127.0.0.1:{port}"})
        write_invitation(moved, 0, invitation := world.folder / "0.toml")
    own = {"population.env": "Pendulum-v1", "population.kwargs": {"max_episode_steps": 32}}
    other = world.site_here(1, own, world.folder / "other")
    world.site_here(0, own, invitation=invitation).result(200)
    other.result(200)

    assert [line["clients"] for line in run.result(200).metrics] == [[0, 1]] * 4
    assert [line["round"] for line in read_metrics(folder)] == [1, 2, 3, 4]
    assert not folder.with_name("site-0-2").exists()
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}
    if not is_renewed:  # another run of that release may have had the same certificate
        assert (folder / "earlier-policy.safetensors").read_bytes() == stored
