"""A coordinator and its sites on loopback, each site a process of its own."""

import asyncio
import itertools
import os
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import FEDRAC, SMALL, TESTS, wait_for
from warm import WarmProcess

from fedrac.backends.local import inline
from fedrac.config.sources import build_config
from fedrac.runs.serve import serve
from fedrac.sites import clock, session, sessions
from fedrac.sites.invitation import read_invitation, trusting, write_invitation
from fedrac.sites.link import Link
from fedrac.sites.roster import read_roster
from fedrac.sites.site import take_part
from fedrac.sites.status import read_status


class Process:
    """A command, with its log. It gets a new interpreter only if it has a path of its own."""

    def __init__(self, command, log, cwd, env):
        self.log, self.policy = log, log.with_suffix(".safetensors")
        if command[0] == sys.executable and env.get("PYTHONPATH") == os.getenv("PYTHONPATH"):
            self._process = WarmProcess(command[1:], log, log, cwd, env)
        else:
            with log.open("w") as file:
                words = list(map(str, command))
                self._process = subprocess.Popen(words, stdout=file, stderr=file, cwd=cwd, env=env)

    def __getattr__(self, name):
        return getattr(self._process, name)

    @property
    def said(self):
        return self.log.read_text()

    def says(self, words):
        wait_for(lambda: self.poll() is not None or words in self.said)
        assert words in self.said

    def ends(self, code=0, words=""):
        assert self.wait(200) == code, self.said
        assert words in self.said and (code == 0 or "Traceback" not in self.said)


def in_background(function, *arguments, **options):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class World:
    def __init__(self, folder):
        self.folder, self.run = folder, folder / "run"
        self.processes, self._numbers = [], itertools.count()

    def serve(self, sites, settings=None, callback=None, endpoint=None):
        """On a thread here, so that a test can act between rounds. Returns a future of the run."""
        everyone = {"population.clients": sites, "federation.clients_per_round": sites}
        usual = {"sites.wait": 200, "ppo.initial_std": 1.0}  # so that log_std counts from 0
        config = build_config({}, SMALL | everyone | usual | (settings or {}))
        return self.serve_config(config, callback, endpoint)

    def serve_config(self, config, callback=None, endpoint=None):
        run = in_background(serve, config, self.run, endpoint, callback, progress=False)
        wait_for(lambda: run.done() or (self.run / "sites/roster.json").exists())
        return run

    def site_here(self, site, settings=None, out=None, last=False, invitation=None):
        """On a thread here, which spares two processes. Returns a future of its policy's file."""

        def work():
            with Link(read_invitation(invitation or self.invitation(site)), 60, "") as link:
                return take_part(link, own, out, open_backend=inline, last=last)

        usual = {"population.env": "tanks:Tank"}
        own = build_config({"import_path": str(TESTS)}, usual | (settings or {}))
        return in_background(work)

    def invitation(self, site, **changes):
        path = self.run / f"invites/{site}.toml"
        if changes:
            changed = read_invitation(path).model_copy(update=changes)
            write_invitation(changed, site, path := self._fresh(".toml"))
        return path

    def light_site(self, site, *faults, script="light_site.py", **changes):
        script, log = Path(__file__).with_name(script), self._fresh(".log")
        files = self.invitation(site, **changes), log.with_suffix(".safetensors")
        return self._start([sys.executable, script, *files, *faults], log)

    def give_up_on_the_rest(self, run, advance, finished):
        """Return the result, without a wait for more than `finished` sites to fetch the policy."""
        wait_for(lambda: run.done() or self.status().count("finished") == finished)
        wait_for(lambda: advance(1) or run.done())
        return run.result()

    def status(self):
        return [site["state"] for site in read_status(self.run)["sites"]]

    def join(self, site, *options, **changes):
        log = self._fresh(".log")
        out = f"--out={log.with_suffix('.safetensors')}"
        return self._start([*FEDRAC, "join", self.invitation(site, **changes), out, *options], log)

    def fedrac(self, *arguments, **environment):
        return self.start([*FEDRAC, *arguments], **environment)

    def start(self, command, **environment):
        return self._start(command, self._fresh(".log"), **environment)

    def _fresh(self, suffix):
        return self.folder / f"{next(self._numbers)}{suffix}"

    def _start(self, command, log, **environment):
        self.processes.append(Process(command, log, cwd=self.folder, env=os.environ | environment))
        return self.processes[-1]


class Relay:
    """Stands between a site and the coordinator, with the coordinator's key, and keeps all it
    hears. It cuts the connection in the middle of the report numbered `cut`."""

    def __init__(self, run, cut=None):
        self.roster, self.cut, self.reports = read_roster(run), cut, 0
        self.up, self.down = [], []  # the bytes of each connection
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(run / self.roster.certificate_file, run / self.roster.key_file)
        self.loop = asyncio.new_event_loop()
        opening = asyncio.start_server(self._connect, "127.0.0.1", 0, ssl=context)
        self.server = self.loop.run_until_complete(opening)
        self.url = f"https://127.0.0.1:{self.server.sockets[0].getsockname()[1]}"
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    async def _connect(self, from_site, to_site):
        from_coordinator, to_coordinator = await asyncio.open_connection(
            "127.0.0.1", self.roster.port, ssl=trusting(self.roster.certificate)
        )
        await asyncio.gather(
            self._pump(from_site, to_coordinator, self.up),
            self._pump(from_coordinator, to_site, self.down),
        )

    async def _pump(self, reader, writer, record):
        record.append(heard := bytearray())
        with suppress(OSError):
            while chunk := await reader.read(1_000_000):
                heard += chunk
                self.reports += chunk.count(b"POST /report")
                if record is self.up and self.reports == self.cut and b'"steps"' in chunk:
                    writer.write(chunk[:-100])
                    break
                writer.write(chunk)
        writer.close()


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    yield world
    for process in world.processes:
        process.kill()
        process.wait()


@pytest.fixture
def advance(monkeypatch):
    """Return a function that moves the coordinator's clock on by some seconds."""
    skipped = []
    for module in (clock, session, sessions):
        monkeypatch.setattr(module, "monotonic", lambda: time.monotonic() + sum(skipped))
    return skipped.append


@pytest.fixture
def relay(world):
    relays = []
    yield lambda **options: relays.append(Relay(world.run, **options)) or relays[-1]
    for each in relays:
        each.loop.call_soon_threadsafe(each.server.close)
        each.loop.call_soon_threadsafe(each.loop.stop)
