"""A round's least possible time, and where fedrac's own goes.

Usage: floor.py PRESET ROUNDS [KEY=VALUE]... Takes turns as timing.py describes. The floor is a
round's matrix products at this core's peak, plus the simulator's bare time on the same steps.
"""

import json
import sys
from collections import Counter
from functools import partial
from itertools import pairwise
from time import perf_counter
from timeit import repeat
from unittest.mock import patch

import mujoco
import numpy as np

from fedrac.backends.local import inline
from fedrac.config import load_config
from fedrac.config.sources import parse_assignments
from fedrac.envs.robots import profiler_clock
from fedrac.federation.client.environments import Environments
from fedrac.federation.server.coordinator import Coordinator
from fedrac.learners.models import model_for
from fedrac.learners.ppo.update import PPOUpdate
from fedrac.runs.loop import first_state
from fedrac.runs.resolve import resolve

STOCK_CLOCK = profiler_clock().value
spent = Counter()


def peak_flops():
    """The best that NumPy or XLA reaches on large square matrices."""
    import jax

    rates = []
    for size in (256, 512):
        square = np.ones((size, size), np.float32)
        for multiply, matrix in (
            (np.matmul, square),
            (jax.jit(jax.numpy.matmul), jax.device_put(square)),
        ):
            times = repeat(
                lambda f=multiply, m=matrix: jax.block_until_ready(f(m, m)), number=1, repeat=12
            )
            rates.append(2 * size**3 / min(times))
    return max(rates)


def round_flops(config, spaces):
    """An epoch is a pass forward and two back. One more pass acts, or judges the steps."""
    networks, flops = model_for(config, spaces), 0
    for layout in (networks.actor, networks.critic):
        products = [2 * inputs * outputs for inputs, outputs in pairwise(layout.widths)]
        flops += config.ppo.epochs * (3 * sum(products) - products[0]) + sum(products)
    return flops * config.ppo.steps * config.federation.clients_per_round


def clock(owner, name, label):
    """Add the time of every call of owner.name to spent[label]."""
    original = getattr(owner, name)

    def timed(*arguments):
        started = perf_counter()
        result = original(*arguments)
        spent[label] += perf_counter() - started
        return result

    setattr(owner, name, timed)


def bare_mujoco(run_round):
    """Note the state before every mj_step, and then time the same calls with nothing between.

    "simulator" is mj_step as MuJoCo's bindings give it, and "tuned simulator" as fedrac runs it.
    """
    step, calls = mujoco.mj_step, []
    fields = "qpos", "qvel", "ctrl", "qacc_warmstart"

    def noting(model, data, frames):
        calls.append((model, data, frames, [getattr(data, name).copy() for name in fields]))
        step(model, data, frames)

    with patch.object(mujoco, "mj_step", noting):
        run_round()
    seconds = Counter()
    for name, clock_address in (("simulator", STOCK_CLOCK), ("tuned simulator", None)):
        profiler_clock().value = clock_address
        for model, data, frames, state in calls:
            data.qpos, data.qvel, data.ctrl, data.qacc_warmstart = state
            started = perf_counter()
            step(model, data, frames)
            seconds[name] += perf_counter() - started
    return seconds


def clock_sumo():
    import libsumo

    for name in ("start", "load", "close"):
        clock(libsumo, name, "simulator")
    clock(libsumo.simulation, "step", "simulator")


def main(preset, rounds, assignments):
    config, clients = resolve(load_config(preset, parse_assignments(assignments)))
    clock(Environments, "_collect", "rollouts")
    clock(PPOUpdate, "fit_critic", "critic")
    clock(PPOUpdate, "fit_actor", "actor")
    clock(Coordinator, "run_round", "whole")
    if preset == "hong-kong":
        clock_sumo()
    with inline(config, clients) as backend:
        coordinator = Coordinator(config, clients, backend)
        state = first_state(coordinator)
        for _ in range(rounds):
            spent.clear()
            run_round = partial(coordinator.run_round, state)
            state, _ = run_round()
            found = dict.fromkeys(["simulator", "tuned simulator"], spent["simulator"]) | spent
            if preset in ("hoppers", "half-cheetahs"):
                found |= bare_mujoco(run_round)
            found |= {"flops": round_flops(config, state.spaces), "peak": peak_flops()}
            print("round", json.dumps(found), flush=True)
            sys.stdin.readline()


main(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
