"""Time rounds between a coordinator and its sites, over TLS on loopback.

python benchmarks/sites.py overhead    three `fedrac join` processes, with next to nothing to learn
python benchmarks/sites.py load        200 light sites that change no weight
python benchmarks/sites.py six         six light sites, each a process. Try it with --masked too
python benchmarks/sites.py fifty       the same with fifty, in two processes
"""

import argparse
import contextlib
import io
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fedrac.compression.codec import CheckedCodec
from fedrac.config import Config
from fedrac.core.moments import Moments, Statistics
from fedrac.core.spaces import Spaces
from fedrac.federation.outcomes import Report
from fedrac.privacy.masking import Masking
from fedrac.sites.invitation import read_invitation
from fedrac.sites.link import Link
from fedrac.sites.site import take_part

STEPS = 8
WARM_UP_ROUNDS = 2
PENDULUM = Spaces(
    {"kind": "Box", "shape": [3]},
    {"kind": "Box", "shape": [1], "low": [-2.0], "high": [2.0], "dtype": "float32"},
)
# Sites, rounds, the width of the layers, and how many processes hold the light sites.
PLANS = {
    "overhead": (3, 100, 128, 0),
    "load": (200, 12, 64, 2),
    "six": (6, 100, 64, 6),
    "fifty": (50, 3, 64, 2),
}


def echo(task):
    samples = np.ones((STEPS, PENDULUM.observation_size))
    moments = Statistics(Moments.of(samples), Moments.of(samples[:, 0]))
    changes = {name: np.zeros_like(task.weights[name]) for name in task.networks}
    metrics = {"kappa": len(task.weights["critics"])} if task.kind == "diagnose" else {"kl": 0}
    return Report(
        task.kind, task.round, task.client, STEPS, changes, moments, metrics, spaces=PENDULUM
    )


def compressing(codec, task):
    """Echo with random changes, as zeros would take next to no bytes."""
    report = echo(task)
    rng = np.random.default_rng([task.round, task.client, task.exchange.number])
    changes = {
        name: 0.01 * rng.standard_normal(len(x), np.float32) for name, x in report.changes.items()
    }
    packed = {name: codec.encode(change) for name, change in changes.items()}
    return replace(report, changes=changes, packed=packed)


def light_site(path, invitation):
    """The real site loop and a connection of its own, without an environment or a learner."""

    def open_backend(config, _):
        masked = config.privacy.secure_aggregation
        answer = partial(Masking(config), run=echo) if masked else echo
        if config.federation.compresses:
            answer = partial(compressing, CheckedCodec(config))
        return contextlib.nullcontext(lambda tasks: list(map(answer, tasks)))

    with Link(invitation, patience=10) as link:
        take_part(link, Config(), policy_of(path), open_backend=open_backend)


def policy_of(invitation):
    return invitation.with_suffix(".safetensors")


def site_commands(plan, invitations):
    if processes := PLANS[plan][3]:
        shares = (invitations[start::processes] for start in range(processes))
        return [[sys.executable, __file__, plan, "--as-sites", *share] for share in shares]
    join = [sys.executable, "-m", "fedrac", "join", "--env=Pendulum-v1", "--patience=10"]
    return [[*join, path, f"--out={policy_of(path)}"] for path in invitations]


def measure(plan, masked, folder):
    from fedrac.runs.serve import serve
    from fedrac.sites.roster import invitation_file, is_served

    sites, rounds, width, _ = PLANS[plan]
    hidden = {"actor_hidden": [width] * 2, "critic_hidden": [width] * 2}
    config = Config(
        population={"clients": sites},
        federation={"clients_per_round": sites, "rounds": rounds},
        ppo={"steps": STEPS, "epochs": 1, **hidden},
        evaluation={"every": 0},
        privacy={"secure_aggregation": masked},
        sites={"wait": 120, "deadline": 120},
    )
    invitations, ends = [invitation_file(folder, site) for site in range(sites)], []
    with contextlib.redirect_stderr(io.StringIO()), ThreadPoolExecutor(1) as thread:
        run = thread.submit(
            serve, config, folder, callback=lambda _: ends.append(time.perf_counter())
        )
        while not (is_served(folder) or run.done()):
            time.sleep(0.05)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        processes = [subprocess.Popen(c, **quiet) for c in site_commands(plan, invitations)]
        lines = run.result().metrics
    failed = sum(process.wait() != 0 for process in processes)

    median, slow = np.percentile(1000 * np.diff(ends[WARM_UP_ROUNDS - 1 :]), [50, 95])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{sites} sites, {rounds} rounds, {lines[-1]['bytes_up'] / sites / 1e3:.0f} kB each way")
    print(f"a round        {median:.0f} ms (median), {slow:.0f} ms (95th percentile)")
    print(f"left out       {sum(len(line['left_out']) for line in lines)} reports")
    print(f"final policy   at {sum(policy_of(path).exists() for path in invitations)} sites")
    print(f"coordinator    {peak:.0f} MB at its peak")
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("plan", choices=PLANS)
    parser.add_argument("--masked", action="store_true", help="with secure aggregation")
    parser.add_argument("--as-sites", nargs="+", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_sites:
        # Read here, or every thread would load the detector of encodings for itself.
        invitations = [read_invitation(path) for path in arguments.as_sites]
        with ThreadPoolExecutor(len(invitations)) as threads:
            list(threads.map(light_site, arguments.as_sites, invitations))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(measure(arguments.plan, arguments.masked, Path(scratch, "run")))
