import shutil
import socket

from helpers import TESTS

from fedrac.backends.sites.backend import Endpoint
from fedrac.config import load_config


def test_a_released_run_goes_on_with_its_released_invitations(world):
    shutil.copytree(TESTS / "released/served-1", world.run)
    with socket.create_server(("127.0.0.1", 0)) as free:  # the stored port may be another's here
        port = free.getsockname()[1]
    config = load_config(world.run / "config.toml", {"federation.rounds": 3})
    run = world.serve_config(config, endpoint=Endpoint(port=port))
    sites = [world.light_site(site, "0=car", url=f"https://127.0.0.1:{port}") for site in (0, 1)]
    assert [line["clients"] for line in run.result(200).metrics] == [[0, 1]] * 3
    for site in sites:
        site.ends()
