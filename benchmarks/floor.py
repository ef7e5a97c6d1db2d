"""A round's least possible time, and where fedrac's own goes.

Usage: floor.py SOURCE ROUNDS [KEY=VALUE]... Takes turns as timing.py describes. The floor is a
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

import gymnasium as gym
import mujoco
import numpy as np

from fedrac.backends.local import inline
from fedrac.config import load_config
from fedrac.config.sources import parse_assignments
from fedrac.federation.client.environments import Environments
from fedrac.federation.server.coordinator import Coordinator
from fedrac.learners.ppo.update import PPOUpdate
from fedrac.learners.registry import learner_for
from fedrac.rollouts.simulator import WALKERS
from fedrac.runs.loop import coordinator_for, first_state
from fedrac.runs.resolve import resolve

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
    networks, flops = learner_for(config, spaces), 0
    for layout in (networks.actor, networks.critic):
        products = [2 * inputs * outputs for inputs, outputs in pairwise(layout.network.widths)]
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
    """Note the state before every step, and then time mj_step on those with nothing between.

    The plain path is noted, as it plays the same episodes from Python.
    """
    step, calls = mujoco.mj_step, []
    fields = "qpos", "qvel", "ctrl", "qacc_warmstart"

    def noting(model, data, nstep):
        calls.append((model, data, nstep, [getattr(data, name).copy() for name in fields]))
        step(model, data, nstep)

    with patch.object(mujoco, "mj_step", noting), patch.dict(WALKERS, clear=True):
        run_round()
    seconds = 0
    for model, data, frames, state in calls:
        data.qpos, data.qvel, data.ctrl, data.qacc_warmstart = state
        started = perf_counter()
        step(model, data, frames)
        seconds += perf_counter() - started
    return seconds


def bare_steps(config):
    """As many steps as a round has, of one environment, on actions that are drawn beforehand."""
    env = gym.make(config.population.env, disable_env_checker=True)
    actions = [env.action_space.sample() for _ in range(config.ppo.steps)]
    env.reset(seed=0)
    started = perf_counter()
    for action in actions * config.federation.clients_per_round:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
    return perf_counter() - started


def clock_sumo():
    import libsumo

    for name in ("start", "load", "close"):
        clock(libsumo, name, "simulator")
    clock(libsumo.simulation, "step", "simulator")


def main(source, rounds, assignments):
    config, clients = resolve(load_config(source, parse_assignments(assignments)))
    clock(Environments, "rollout", "rollouts")
    clock(PPOUpdate, "fit_critic", "critic")
    clock(PPOUpdate, "fit_actor", "actor")
    clock(Coordinator, "run_round", "whole")
    if source == "hong-kong":
        clock_sumo()
    with inline(config, clients) as backend:
        coordinator = coordinator_for(config, clients, backend)
        state = first_state(coordinator)
        for _ in range(rounds):
            spent.clear()
            run_round = partial(coordinator.run_round, state)
            state, _ = run_round()
            found = {"simulator": 0} | spent
            if config.population.env in WALKERS:
                found["simulator"] = bare_mujoco(run_round)
            elif config.population.env in gym.registry:
                found["simulator"] = bare_steps(config)
            found |= {"flops": round_flops(config, state.spaces), "peak": peak_flops()}
            print("round", json.dumps(found), flush=True)
            sys.stdin.readline()


main(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
