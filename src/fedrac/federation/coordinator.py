"""The coordinator's half of Algorithm 1, as pure functions of the state."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedrac.arrays import Arrays
from fedrac.config import PPO, Config
from fedrac.errors import RunFailed
from fedrac.federation.messages import Kind, Report, Task
from fedrac.federation.model import networks_for
from fedrac.federation.state import State
from fedrac.federation.strategies import FedAvg, Update
from fedrac.moments import Statistics
from fedrac.seeds import generator

KL_TOLERANCE = 1.5


def participants(config: Config, state: State) -> list[int]:
    """K of the N clients, uniformly and without replacement."""
    rng = generator(config.seed, "clients", state.round + 1)
    drawn = rng.choice(len(state.betas), config.federation.clients_per_round, replace=False)
    return sorted(np.atleast_1d(drawn).tolist())


def quorum(config: Config, clients: int) -> int:
    """How many of `clients` must report. The margin keeps 0.7 × 10 from rounding up to 8."""
    return max(1, math.ceil(config.federation.quorum * clients - 1e-9))


def plan(
    config: Config, strategy: FedAvg, state: State, clients: list[int], networks: Sequence[str]
) -> list[Task]:
    """Ask each of `clients` to fit `networks` to its own steps."""
    pooled = config.federation.mode == "pooled"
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
                for n in networks
            },
            beta=float(state.betas[client]),
            peers=tuple(clients[1:]) if pooled else (),
            pinned=config.population.keep_alive or "critic" not in networks,
        )
        for client in (clients[:1] if pooled else clients)
    ]


def plan_to_act(kind: Kind, state: State, clients: Sequence[int]) -> list[Task]:
    """Tasks that run the policy and learn nothing, and so need no critic."""
    actors = ({"actor": state.weights_of(client)["actor"]} for client in clients)
    return [
        Task(kind, state.round, client, state.spaces, actor, state.statistics_of(client))
        for client, actor in zip(clients, actors, strict=True)
    ]


def commit(config: Config, strategy: FedAvg, state: State, reports: Sequence[Report]) -> State:
    """Fold in screened reports, sorted by client. The actors' arrival ends the round."""
    if config.federation.mode == "alone":
        state = replace(
            state, own_weights=state.own_weights | {r.client: r.weights for r in reports}
        )
    else:
        for network in reports[0].weights:
            state = _aggregated(config, strategy, state, reports, network)
    if "actor" not in reports[0].weights:
        return state
    moments = {report.client: report.statistics for report in reports if report.statistics}
    return replace(
        state,
        round=state.round + 1,
        env_steps=state.env_steps + sum(report.steps for report in reports),
        betas=_adapted_betas(config, state.betas, reports),
        statistics=functools.reduce(operator.add, moments.values(), state.statistics),
        own_statistics=_own_statistics(config, state.own_statistics, moments),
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
    old, pace = state.weights[network], networks_for(config, state.spaces).pace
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


def _adapted_betas(config: Config, betas: np.ndarray, reports: Sequence[Report]) -> np.ndarray:
    betas = betas.copy()
    for report in reports if config.ppo.objective == "kl" else ():
        whose = slice(None) if config.federation.mode == "pooled" else report.client
        betas[whose] = adapted_beta(config.ppo, betas[report.client], report.metrics["kl"])
    return betas


def _own_statistics(
    config: Config, own: dict[int, Statistics], fresh: dict[int, Statistics]
) -> dict[int, Statistics]:
    if config.federation.statistics == "shared" and config.federation.mode != "alone":
        return own
    return own | {
        client: own[client] + new if client in own else new for client, new in fresh.items()
    }
