"""Real proxies, on loopback, between a site and its coordinator."""

import shutil
import signal
import socket
import ssl
import threading
from contextlib import suppress

import pytest
from helpers import TESTS, wait_for

import fedrac
from fedrac.sites.backend import Endpoint
from fedrac.sites.endpoint import checked_certificate, make_certificate
from fedrac.sites.invitation import read_invitation, trusting
from fedrac.sites.link import Link, ways_to
from fedrac.sites.roster import read_roster

CAR = "fedrac.envs.mountain_car:ShiftedMountainCar"
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log access.log;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path f; uwsgi_temp_path u; scgi_temp_path s;
    {}
}}
"""


@pytest.fixture(autouse=True)
def no_proxy_variables(monkeypatch):
    for name in ("https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def start(world, port, program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on the PATH")
    process = world.start([program, *arguments])
    wait_for(lambda: listens(port) or process.poll() is not None)
    assert process.poll() is None, process.said
    return process


def tinyproxy(world, *lines):
    settings = [f"Port {(port := free_port())}", "Listen 127.0.0.1", "LogLevel Connect", *lines]
    (path := world.folder / f"{port}.conf").write_text("\n".join(settings) + "\n")
    return start(world, port, "tinyproxy", "-d", "-c", path), f"127.0.0.1:{port}"


def nginx(world, port, old="", new=""):
    """With the manual's example, changed only in its ports and its folder."""
    block = (TESTS.parent / "examples/nginx.conf").read_text().replace(old, new)
    block = block.replace("8443", str(read_roster(world.run).port))
    block = block.replace("listen 443", f"listen 127.0.0.1:{port}")
    (path := world.folder / "nginx.conf").write_text(
        NGINX.format(block.replace("/srv/fleet", str(world.run)))
    )
    return start(world, port, "nginx", "-p", world.folder, "-e", "stderr", "-c", path)


def stop(process):
    process.terminate()
    process.wait()


def test_sites_train_through_a_proxy_that_sees_only_tls(world, monkeypatch):
    run = world.serve(2)
    proxy, address = tinyproxy(world, "BasicAuth ann sesame")
    by_flag = world.join(0, f"--env={CAR}", f"--proxy=http://ann:sesame@{address}")
    monkeypatch.setenv("HTTPS_PROXY", f"ann:sesame@{address}")
    by_variable = world.light_site(1, "0=car")
    for site in (by_flag, by_variable):
        site.ends(0, f"through the proxy http://{address}")
        assert "sesame" not in site.said
    assert not any(line["left_out"] for line in run.result(200).metrics)
    assert f"CONNECT 127.0.0.1:{read_roster(world.run).port}" in proxy.said
    assert "/terms" not in proxy.said


def test_only_a_proxy_from_the_variables_is_bypassed_when_it_fails(world, monkeypatch, caplog):
    run = world.serve(1)
    invitation = read_invitation(world.invitation(0))
    failing = {
        tinyproxy(world, "BasicAuth ann sesame")[1]: "407 .* Give --proxy http://USER",
        tinyproxy(world, "ConnectPort 443")[1]: "403 .* be let through",
        f"127.0.0.1:{free_port()}": "Connection refused",
    }
    for address, words in failing.items():
        with Link(invitation, 0, address) as link, pytest.raises(fedrac.RunFailed, match=words):
            link.ask("/terms")
    for address in (*failing, "socks5://127.0.0.1:1", "http://[:"):
        monkeypatch.setenv("https_proxy", address)
        caplog.clear()
        with Link(invitation, 0) as link:
            assert link.ask("/terms").body and "Connecting directly" in caplog.text
    world.light_site(0).ends()
    run.result(200)


def test_the_certificate_is_checked_through_a_proxy(world):
    run = world.serve(1)
    make_certificate(*(files := (world.folder / "other.pem", world.folder / "other.key")))
    invitation = read_invitation(world.invitation(0, certificate=checked_certificate(*files)))
    refused = pytest.raises(fedrac.BadInput, match=r"does not match .* inspects TLS")
    with Link(invitation, 0, tinyproxy(world)[1]) as link, refused:
        link.ask("/terms")
    world.light_site(0).ends()
    run.result(200)


def test_which_ways_are_tried(monkeypatch):
    def tried(url, proxy=None):
        return list(map(str, ways_to(url, proxy)))

    monkeypatch.setenv("ALL_PROXY", "http://ann:sesame@gate.test:3128/")
    monkeypatch.setenv("NO_PROXY", "localhost,.inside.test")
    assert tried("https://hub.test:1") == ["through the proxy http://gate.test:3128", "directly"]
    assert tried("https://hub.inside.test:1") == tried("https://hub.test:1", "") == ["directly"]
    assert tried("https://hub.inside.test", "own.test:8") == ["through the proxy http://own.test:8"]
    for bad in ("socks5://gate.test", "http://", "gate.test:many", "gate.test:99999"):
        with pytest.raises(fedrac.BadInput, match="--proxy should have the form"):
            tried("https://hub.test", bad)


def test_a_site_behind_nginx_outlasts_its_mistakes(world):
    port = free_port()
    run = world.serve(1, endpoint=Endpoint(url=f"https://127.0.0.1:{port}"))
    site = world.light_site(0)
    mistakes = {
        f"answers {status}": ("location / {", f"location / {{ return {status};")
        for status in (401, 404, 429, 503)
    }
    mistakes["answers 502"] = ("127.0.0.1:8443;", f"127.0.0.1:{free_port()};")
    mistakes["413 Request Entity Too Large. Raise its limit"] = ("16m", "500")
    for words, mistake in mistakes.items():
        server = nginx(world, port, *mistake)
        site.says(words)
        stop(server)
    nginx(world, port)
    site.ends(0, "answers again")
    assert [line["clients"] for line in run.result(200).metrics] == [[0]] * 3
    assert "<html>" not in site.said and "refuses" not in site.said


def test_the_coordinators_own_refusal_comes_through_nginx(world):
    port = free_port()
    run = world.serve(1, endpoint=Endpoint(url=f"https://127.0.0.1:{port}"))
    nginx(world, port)
    world.light_site(0, token="x" * 43).ends(1, "its token is wrong or revoked")
    world.light_site(0).ends()
    run.result(200)


def test_every_address_means_ipv4_too(world):
    """`::ffff:127.0.0.1` can be bound only by a socket that is open to IPv4, as `::` must be."""
    run = world.serve(1, endpoint=Endpoint(host="::ffff:127.0.0.1"))
    world.light_site(0, url=f"https://127.0.0.1:{read_roster(world.run).port}").ends()
    run.result(200)


def test_the_server_stops_although_its_callers_are_silent(world):
    def after_round(line):
        frozen.send_signal(signal.SIGSTOP)
        raise KeyboardInterrupt

    before = set(threading.enumerate())
    run = world.serve(1, callback=after_round)
    roster = read_roster(world.run)
    mute, greeted = (socket.create_connection(("127.0.0.1", roster.port), 30) for _ in range(2))
    greeted = trusting(roster.certificate).wrap_socket(greeted)
    frozen = world.light_site(0)
    assert isinstance(run.exception(200), KeyboardInterrupt)
    assert not [t for t in set(threading.enumerate()) - before if t.name == "fedrac server"]
    for connection in (mute, greeted):
        with connection, suppress(ConnectionError, ssl.SSLError):
            assert connection.recv(1) == b""
