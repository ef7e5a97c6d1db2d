"""How far the next round may move the policy, given how far this one did."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedrac.config import PPO, Config
from fedrac.federation.messages import Report
from fedrac.federation.server.aggregators import aggregator_of
from fedrac.federation.state import Pace, State

KL_TOLERANCE = 1.5
SLOWDOWN, SPEEDUP = 1.5, 1.2  # of the server's rate
SLOWEST = 1e-3


def each_by_itself(config: Config, state: State, reports: Sequence[Report]) -> State:
    """Each client's β follows its own KL."""
    betas = state.betas.copy()
    for report in reports:
        betas[report.client] = adapted_beta(config.ppo, betas[report.client], report.metrics["kl"])
    return replace(state, betas=betas)


def with_one_beta(config: Config, state: State, kl: float) -> State:
    beta = adapted_beta(config.ppo, state.betas[0], kl)
    return replace(state, betas=np.full_like(state.betas, beta))


def coordinated(config: Config, state: State, reports: Sequence[Report]) -> State:
    """One β, one scale for advantages, and a server rate that follows the KL.

    The penalty alone cannot hold the KL, as Adam's step is as long whatever the gradient's size.
    """
    pairs = [np.array([r.metrics["kl"], r.metrics.get("advantage_rms", 0) ** 2]) for r in reports]
    kl, square = aggregator_of(config.federation)(pairs, [r.steps for r in reports]).tolist()
    too_far, share = kl > config.ppo.kl_target * KL_TOLERANCE, state.pace.rate_share
    share = max(SLOWEST, share / SLOWDOWN) if too_far else min(1.0, share * SPEEDUP)
    return replace(with_one_beta(config, state, kl), pace=Pace(share, square**0.5 or None))


def adapted_beta(ppo: PPO, beta: float, kl: float) -> float:
    if ppo.objective != "kl":
        return beta
    if kl > ppo.kl_target * KL_TOLERANCE:
        beta *= 2
    elif kl < ppo.kl_target / KL_TOLERANCE:
        beta /= 2
    return min(max(beta, ppo.min_beta), ppo.max_beta)
