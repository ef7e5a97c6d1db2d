"""Small runs, and ways to compare them."""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import load_file
from warm import WarmProcess

from fedrac.backends.local import inline
from fedrac.config import Config, load_config
from fedrac.config.sources import build_config
from fedrac.core.moments import Statistics
from fedrac.learners.registry import learner_for, policy_of
from fedrac.models.networks import Layout
from fedrac.models.perceptron import Perceptron
from fedrac.runs.train import carry_on, start

TESTS = Path(__file__).parent
FEDRAC = [sys.executable, "-m", "fedrac"]

# Tests that share these sizes share their compiled code too.
SMALL = {
    "population.clients": 4,
    "federation.clients_per_round": 3,
    "federation.rounds": 3,
    "ppo.steps": 128,
    "ppo.batch_size": 64,
    "ppo.epochs": 2,
    "ppo.actor_hidden": [8],
    "ppo.critic_hidden": [8],
    "evaluation.episodes": 1,
}


SMALL_SAC = {key: value for key, value in SMALL.items() if not key.startswith("ppo.")} | {
    "federation.learner": "sac",
    "sac.steps": 17,
    "sac.updates": 40,
    "sac.actor_hidden": [8],
    "sac.critic_hidden": [16],
}


def small_sac(env, settings=None):
    chosen = SMALL_SAC | {"population.env": env} | (settings or {})
    return build_config({"import_path": str(TESTS)}, chosen)


def small(settings=None, preset="mountain-cars"):
    return load_config(preset, SMALL | (settings or {}))


def small_on(env, settings=None):
    return build_config(
        {"import_path": str(TESTS)}, SMALL | {"population.env": env} | (settings or {})
    )


def train_here(config, folder, callback=None):
    """In this process, which spares the start of a worker."""
    return start(config, Path(folder), inline, callback)


def resume_here(folder, rounds=None):
    return carry_on(Path(folder), {"federation.rounds": rounds} if rounds else {}, inline)


def random_policy(spaces, seed=0, memory=0):
    """Untrained, but with actions that depend on what it sees."""
    config = Config(ppo={"actor_gain": 1}, network={"memory": memory})
    actor = learner_for(config, spaces).initial_weights(np.random.default_rng(seed))["actor"]
    return policy_of(config, spaces, actor, Statistics.empty(spaces.observation_size), 0)


def layout_of(widths, stds=0, activation="relu"):
    return Layout(Perceptron(widths[0], widths[-1], tuple(widths[1:-1]), activation), stds)


def flags(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def cli(*arguments, cwd=None, env=None):
    """Run a command to its end. With an `env` of its own, it gets a new interpreter."""
    command = [*FEDRAC, *map(str, arguments)]
    if env:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=300, cwd=cwd, env=env
        )
    with TemporaryDirectory() as scratch:
        logs = Path(scratch, "stdout"), Path(scratch, "stderr")
        process = WarmProcess(command[1:], *logs, cwd)
        try:
            code = process.wait(300)
        finally:
            process.kill()
        return subprocess.CompletedProcess(command, code, *(log.read_text() for log in logs))


def arrays(folder):
    return load_file(Path(folder, "checkpoint.safetensors"))


def assert_same_arrays(one, other):
    one, other = arrays(one), arrays(other)
    assert one.keys() == other.keys()
    for name in one:
        np.testing.assert_array_equal(one[name], other[name], err_msg=name)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


def rounds_logged(folder):
    path = Path(folder, "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


def is_running(pid):
    """False for a zombie too, which a container's first process may never reap."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.returncode == 0 and not state.stdout.strip().startswith("Z")


def children_of(pid):
    listing = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True)
    return [int(child) for child in listing.stdout.split()]
