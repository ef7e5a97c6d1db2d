"""Time rounds over slow and lossy links, between network namespaces. It needs root and iproute2.

    python benchmarks/links.py [--rounds N] [--congestion reno]

Each site has a namespace and a link of its own. This script carries every packet between the
link's two TUN devices, and delays or drops it, so the kernel needs no netem. The sites learn
nothing: all the time is the network's and the protocol's.
"""

import argparse
import collections
import contextlib
import fcntl
import io
import os
import random
import select
import struct
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from sites import STEPS, light_site

from fedrac.config import Config
from fedrac.runs.serve import serve
from fedrac.sites.backend import Endpoint
from fedrac.sites.invitation import read_invitation
from fedrac.sites.link import Link
from fedrac.sites.roster import invitation_file, is_served

SITES, WARM_UP_ROUNDS, EXCHANGES = 3, 2, 8
# Seconds of delay and share of packets lost, each way, and federation.compression.
LINKS = [(0.0, 0.0, 1), (0.05, 0.0, 1), (0.05, 0.01, 1), (0.05, 0.01, 8), (0.05, 0.01, 32)]
HUB = "192.0.2.1"  # addresses set aside for documentation, and here known only to these namespaces
TUNSETIFF, TUN_WITHOUT_HEADERS = 0x400454CA, 0x1001
HEADER = "exchanges     delay  loss      median       mean  round trips  requests  left out     kB"
ME = [sys.executable, __file__]


def sh(*words):
    subprocess.run(list(map(str, words)), check=True)


def tun(name):
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH", name.encode(), TUN_WITHOUT_HEADERS))
    return device


def carry(far_end, delay, loss):
    """Pass packets from each device to its `far_end`, for ever."""
    with contextlib.suppress(PermissionError):
        os.nice(-10)  # or a busy machine adds to the delay
    rng, in_flight = random.Random(0), collections.deque()
    while True:
        wait = max(0, in_flight[0][0] - time.monotonic()) if in_flight else None
        for device in select.select(list(far_end), [], [], wait)[0]:
            packet = os.read(device, 65_536)
            if rng.random() >= loss:
                in_flight.append((time.monotonic() + delay, far_end[device], packet))
        while in_flight and in_flight[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):
                os.write(*in_flight.popleft()[1:])


@contextlib.contextmanager
def network(delay, loss, congestion):
    """This process's own namespace is the coordinator's. Yields a command to enter each site's."""
    far_end, entrances = {}, []
    algorithm = ["sysctl", "-qw", f"net.ipv4.tcp_congestion_control={congestion}"]
    sh("ip", "link", "set", "lo", "up")
    sh(*algorithm)
    with contextlib.ExitStack() as undo:
        for site in range(SITES):
            name, address = f"fedrac-{os.getpid()}-{site}", f"192.0.2.{site + 2}"
            sh("ip", "netns", "add", name)
            undo.callback(sh, "ip", "netns", "delete", name)
            near, far = tun(f"near{site}"), tun(f"far{site}")
            far_end |= {near: far, far: near}
            entrances.append(inside := ["ip", "netns", "exec", name])
            sh("ip", "link", "set", f"far{site}", "netns", name)
            for prefix, device, ends in [
                ([], "near", (HUB, address)),
                (inside, "far", (address, HUB)),
            ]:
                sh(
                    *prefix,
                    "ip",
                    "address",
                    "add",
                    ends[0],
                    "peer",
                    ends[1],
                    "dev",
                    f"{device}{site}",
                )
                sh(*prefix, "ip", "link", "set", f"{device}{site}", "up")
            sh(*inside, *algorithm)
        if not (carrier := os.fork()):
            carry(far_end, delay, loss)
        undo.callback(os.kill, carrier, 9)
        yield entrances


def counting_site(invitation):
    """Print how many requests it made, less the heartbeats, for which nothing waits."""
    paths, send = [], Link._send
    Link._send = lambda self, way, path, *rest: paths.append(path) or send(self, way, path, *rest)
    light_site(invitation, read_invitation(invitation))
    print(sum(path.startswith(("/task", "/report")) for path in paths))


def measure(exchanges, rounds, delay, loss, compression, congestion):
    """Print the rounds' seconds, the requests for each exchange, and the reports left out."""
    config = Config(
        population={"clients": SITES},
        federation={
            "rounds": rounds + WARM_UP_ROUNDS,
            "exchanges": exchanges,
            "compression": compression,
        },
        ppo={"steps": STEPS, "epochs": exchanges},
        evaluation={"every": 0},
        sites={"wait": 120, "deadline": 120},
    )
    with (
        network(delay, loss, congestion) as entrances,
        tempfile.TemporaryDirectory() as scratch,
        contextlib.redirect_stderr(io.StringIO()),
        ThreadPoolExecutor(1) as thread,
    ):
        folder = Path(scratch, "run")
        run = thread.submit(serve, config, folder, Endpoint(HUB), progress=False)
        while not (is_served(folder) or run.done()):
            time.sleep(0.05)
        commands = [
            [*e, *ME, "--as-site", invitation_file(folder, n)] for n, e in enumerate(entrances)
        ]
        quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        sites = [subprocess.Popen(command, **quiet) for command in commands]
        lines = run.result().metrics
        requests = np.mean([int(site.communicate()[0]) for site in sites]) / len(lines) / exchanges
    seconds = [line["seconds"] for line in lines[WARM_UP_ROUNDS:]]
    trips = f"{np.mean(seconds) / exchanges / (2 * delay):.2f}" if delay else "-"
    print(
        f"{exchanges:9}  {1000 * delay:5.0f} ms  {loss:4.0%}  {np.median(seconds):8.3f} s"
        f"  {np.mean(seconds):7.3f} s  {trips:>11}  {requests:8.2f}"
        f"  {sum(len(line['left_out']) for line in lines):8}"
        f"  {lines[-1]['bytes_up'] / SITES / exchanges / 1e3:5.0f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=8, help="of 8 exchanges each")
    parser.add_argument(
        "--congestion", default="reno", help="one of tcp_allowed_congestion_control"
    )
    parser.add_argument("--as-site", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--case", type=float, nargs=3, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.as_site:
        counting_site(given.as_site)
    elif given.case:
        measure(EXCHANGES, given.rounds, *given.case, given.congestion)
    else:
        print("For a round, and then for an exchange:")
        print(HEADER, flush=True)
        for link in LINKS:
            sh("unshare", "--net", "--mount", *ME, *sys.argv[1:], "--case", *link)
