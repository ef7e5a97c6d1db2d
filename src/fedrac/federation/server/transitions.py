"""From a state to tasks, and from reports to the next state. All of it is pure."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedrac.config import PPO, Config
from fedrac.core.arrays import Arrays
from fedrac.core.errors import RunFailed
from fedrac.core.seeds import generator
from fedrac.federation.messages import NETWORKS, Kind, Report, Task
from fedrac.federation.server.modes import Mode
from fedrac.federation.server.strategies import FedAvg, Update
from fedrac.federation.state import State
from fedrac.learners.models import model_for

KL_TOLERANCE = 1.5


class Stage(NamedTuple):
    """One of a round's exchanges, as planned."""

    networks: Sequence[str]  # those that the clients fit
    first: bool = True
    last: bool = True


def stages(config: Config) -> list[Stage]:
    if config.federation.order == "two-stage":
        return [Stage(["critic"], last=False), Stage(["actor"], first=False)]
    return [Stage(NETWORKS)]


def participants(config: Config, state: State) -> list[int]:
    """K of the N clients, uniformly and without replacement."""
    rng = generator(config.seed, "clients", state.round + 1)
    drawn = rng.choice(len(state.betas), config.federation.clients_per_round, replace=False)
    return sorted(np.atleast_1d(drawn).tolist())


def quorum(config: Config, clients: int) -> int:
    """How many of `clients` must report. The margin keeps 0.7 × 10 from rounding up to 8."""
    return max(1, math.ceil(config.federation.quorum * clients - 1e-9))


def plan(
    config: Config, strategy: FedAvg, state: State, clients: list[int], stage: Stage
) -> list[Task]:
    """Ask each of `clients` to fit the stage's networks to its own steps."""
    return [
        Task(
            "train",
            state.round + 1,
            client,
            state.spaces,
            state.weights_of(client),
            state.statistics_of(client),
            {
                n: strategy.steer(state.weights[n], client, state.memory.get(n, {}))
                for n in stage.networks
            },
            beta=float(state.betas[client]),
            pinned=config.population.keep_alive or not stage.first,
            last=stage.last,
        )
        for client in clients
    ]


def plan_to_act(kind: Kind, state: State, clients: Sequence[int]) -> list[Task]:
    """Tasks that run the policy and learn nothing, and so need no critic."""
    actors = ({"actor": state.weights_of(client)["actor"]} for client in clients)
    return [
        Task(kind, state.round, client, state.spaces, actor, state.statistics_of(client))
        for client, actor in zip(clients, actors, strict=True)
    ]


def commit(config: Config, strategy: FedAvg, state: State, reports: Sequence[Report]) -> State:
    """Aggregate each network of the screened `reports`, which are sorted by client."""
    for network in reports[0].weights:
        state = _aggregated(config, strategy, state, reports, network)
    return state


def end_round(config: Config, mode: Mode, state: State, reports: Sequence[Report]) -> State:
    """Count the round whose last exchange gave `reports`, and take in their KL and moments."""
    betas = state.betas.copy()
    for r in reports if config.ppo.objective == "kl" else ():
        betas[mode.sharing_beta(r.client)] = adapted_beta(
            config.ppo, betas[r.client], r.metrics["kl"]
        )
    moments = {report.client: report.statistics for report in reports if report.statistics}
    own = state.own_statistics
    if mode.keeps_own_statistics(config):
        own = own | {c: own[c] + new if c in own else new for c, new in moments.items()}
    return replace(
        state,
        round=state.round + 1,
        env_steps=state.env_steps + sum(report.steps for report in reports),
        betas=betas,
        statistics=functools.reduce(operator.add, moments.values(), state.statistics),
        own_statistics=own,
    )


def adapted_beta(ppo: PPO, beta: float, kl: float) -> float:
    if kl > ppo.kl_target * KL_TOLERANCE:
        beta *= 2
    elif kl < ppo.kl_target / KL_TOLERANCE:
        beta /= 2
    return min(max(beta, ppo.min_beta), ppo.max_beta)


def _aggregated(
    config: Config, strategy: FedAvg, state: State, reports: Sequence[Report], network: str
) -> State:
    old, pace = state.weights[network], model_for(config, state.spaces).steps_and_rate
    updates = [
        Update(r.client, r.weights[network], r.steps, *pace(network, r.round, r.steps))
        for r in reports
    ]
    weights, memory = strategy.aggregate(old, updates, state.memory.get(network, {}))
    weights = np.asarray(weights, np.float32)
    if weights.shape != old.shape or not np.isfinite(weights).all():
        raise RunFailed(
            f"In round {state.round + 1}, the strategy gave a misshapen or non-finite {network}."
        )
    memories: dict[str, Arrays] = state.memory | {network: memory}
    return replace(state, weights=state.weights | {network: weights}, memory=memories)
