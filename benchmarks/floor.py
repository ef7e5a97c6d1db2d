"""A round's least possible time, and where fedrac's own goes.

Usage: floor.py PRESET [KEY=VALUE]... Prints JSON, in seconds a round. The floor is the round's
matrix products at this core's peak, plus the simulator's bare time on the very same steps.
"""

import json
import sys
from collections import Counter
from itertools import pairwise
from time import perf_counter
from timeit import repeat

import mujoco
import numpy as np

from fedrac.backends.local import inline
from fedrac.config import load_config
from fedrac.config.sources import parse_assignments
from fedrac.envs.mujoco import profiler_clock
from fedrac.federation.host import Host
from fedrac.federation.model import networks_for
from fedrac.federation.rounds import Federation
from fedrac.loop import first_state
from fedrac.ppo.learner import Lesson
from fedrac.resolve import resolve

STOCK_CLOCK = profiler_clock().value
spent = Counter()


def peak_flops():
    """The best that NumPy or XLA reaches on large square matrices."""
    import jax

    rates = []
    for size in (256, 512, 1024):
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
    networks, flops = networks_for(config, spaces), 0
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


def bare_mujoco(run_rounds):
    """Note the state before every mj_step, and then time the same calls with nothing between.

    "simulator" is mj_step as MuJoCo's bindings give it, and "tuned simulator" as fedrac runs it.
    """
    step, calls = mujoco.mj_step, []
    fields = "qpos", "qvel", "ctrl", "qacc_warmstart"

    def noting(model, data, frames):
        calls.append((model, data, frames, [getattr(data, name).copy() for name in fields]))
        step(model, data, frames)

    mujoco.mj_step = noting
    run_rounds()
    seconds = Counter()
    for name, clock_address in (("tuned simulator", None), ("simulator", STOCK_CLOCK)):
        profiler_clock().value = clock_address
        for model, data, frames, state in calls:
            data.qpos, data.qvel, data.ctrl, data.qacc_warmstart = state
            started = perf_counter()
            step(model, data, frames)
            seconds[name] += perf_counter() - started
    return seconds


def bare_sumo(run_rounds):
    import libsumo

    for owner, name in (
        (libsumo, "start"),
        (libsumo, "load"),
        (libsumo, "close"),
        (libsumo.simulation, "step"),
    ):
        clock(owner, name, "sumo")
    run_rounds()
    return {"simulator": spent["sumo"]}


def main(preset, assignments):
    config, clients = resolve(load_config(preset, parse_assignments(assignments)))
    steady = config.federation.rounds - 1
    clock(Host, "_collect", "rollouts")
    clock(Lesson, "fit_critic", "critic")
    clock(Lesson, "fit_actor", "actor")
    clock(Federation, "run_round", "whole")
    with inline(config, clients) as backend:
        federation = Federation(config, clients, backend)
        warm, _ = federation.run_round(first_state(federation))

        def run_rounds():
            state = warm
            for _ in range(steady):
                state, _ = federation.run_round(state)

        spent.clear()
        run_rounds()
        seconds = {label: total / steady for label, total in spent.items()}
        bare = {"mountain-cars": lambda _: {"simulator": 0}, "hong-kong": bare_sumo}.get(
            preset, bare_mujoco
        )
        seconds |= {label: total / steady for label, total in bare(run_rounds).items()}
        seconds.setdefault("tuned simulator", seconds["simulator"])
    peak = peak_flops()
    print(json.dumps(seconds | {"products": round_flops(config, warm.spaces) / peak, "peak": peak}))


main(sys.argv[1], sys.argv[2:])
