"""What a coordinator and a site wait for: slow steps, a wrong clock, a pause that is asked for."""

import socket
import ssl
import threading
from contextlib import suppress

import pytest
from certificates import issued_certificate
from helpers import TESTS

import fedrac
from fedrac.sites.invitation import Invitation
from fedrac.sites.link import Link, asked_pause, is_exempt

SLOW = """
import pathlib, time, tanks

class Slow(tanks.Tank):
    def step(self, action):
        time.sleep(0.15 if pathlib.Path("slow").exists() else 0)
        return super().step(action)
"""


def test_a_site_that_steps_is_waited_for_past_the_deadline(world, caplog):
    """Round 2 sleeps for 32 × 0.15 s. The deadline is cut to 2 s once the site has compiled."""

    def after_round(line):
        raise KeyboardInterrupt

    (world.folder / "tanks.py").write_text((TESTS / "tanks.py").read_text())
    (world.folder / "slow_plant.py").write_text(SLOW)
    settings = {"federation.rounds": 2, "evaluation.every": 0, "ppo.steps": 32}
    settings |= {"ppo.batch_size": 32}
    run, site = world.serve(1, settings, after_round), world.join(0, "--env=slow_plant:Slow")
    assert isinstance(run.exception(200), KeyboardInterrupt)
    (world.folder / "slow").touch()
    lines = world.serve(1, settings | {"sites.deadline": 2}).result(200).metrics
    assert [(line["clients"], line["left_out"]) for line in lines] == [([0], [])] * 2
    assert "still stepping: 0" in caplog.text
    site.ends()


@pytest.mark.parametrize(
    ("first_day", "last_day", "words"),
    [(5, 30, "before the coordinator's certificate was made"), (-9, -1, "has expired")],
)
def test_a_site_whose_clock_is_wrong_names_it_and_keeps_calling(
    tmp_path, first_day, last_day, words
):
    def greet():
        with suppress(OSError):  # until the listener is shut
            while connection := listener.accept()[0]:
                calls.append(connection)
                with connection, suppress(OSError):
                    context.wrap_socket(connection, server_side=True).close()

    file, calls = issued_certificate(tmp_path, last_day, first_day).certificate, []
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)
    certificate = file.read_text().partition("-----BEGIN PRIVATE")[0]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=greet, daemon=True).start()
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        with (
            Link(Invitation(url=url, token="t" * 43, certificate=certificate), 0.3, "") as link,
            pytest.raises(fedrac.RunFailed, match=f"this machine's clock says .*{words}"),
        ):
            link.ask("/terms")
        listener.shutdown(socket.SHUT_RDWR)
    assert len(calls) > 1


@pytest.mark.parametrize(
    ("no_proxy", "host", "expected"),
    [
        ("10.0.0.0/8", "10.2.3.4", True),
        ("10.0.0.0/8", "11.2.3.4", False),
        ("10.1.2.3/8", "10.2.3.4", True),
        ("2.3.4", "10.2.3.4", False),
        ("localhost, ::1", "[::1]", True),
        ("::1", "[0:0::1]", True),
        ("::1", "[::2]", False),
        ("fd00::/8", "[fd12::5]", True),
        ("10.0.0.0/8,::1", "hub.test", False),
        (".Inside.test", "inside.test", True),
        ("inside.test", "hub.inside.test.", True),
        ("side.test", "inside.test", False),
        ("hub.test:8443", "hub.test", True),
        ("hub.test:1", "hub.test", False),
        ("*", "hub.test", True),
        ("", "hub.test", False),
    ],
)
def test_no_proxy_takes_names_addresses_and_networks(no_proxy, host, expected):
    assert is_exempt(f"https://{host}:8443", no_proxy) == expected


@pytest.mark.parametrize(
    ("asked", "seconds"),
    [
        ("7", 7),
        ("86400", 60),
        ("Sun, 06 Nov 1994 08:49:50 GMT", 20),
        ("Sunday, 06-Nov-94 08:49:50 GMT", 20),
        ("Sun Nov  6 08:49:50 1994", 20),
        ("Sun, 06 Nov 1994 08:00:00 GMT", 0),
        ("soon", 0),
        ("", 0),
    ],
)
def test_retry_after_is_seconds_or_a_date_by_the_senders_clock(asked, seconds):
    assert asked_pause({"retry-after": asked, "date": "Sun, 06 Nov 1994 08:49:30 GMT"}) == seconds
