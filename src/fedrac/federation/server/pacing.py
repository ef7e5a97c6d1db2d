"""Adapt how far the next round may move the policy to how far this one did."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median

import numpy as np

from fedrac.config import PPO, Config
from fedrac.config.federation import Federation
from fedrac.federation.outcomes import Report
from fedrac.federation.server.aggregation import aggregator_of
from fedrac.federation.state import KLController, State

KL_TOLERANCE = 1.5
# of the server's rate
SLOWDOWN = 1.5
SPEEDUP = 1.2
SLOWEST = 1e-3
# times the KL's target
FAR_BELOW = 10
FAR_ABOVE = 3
CHOICES_STIFFNESS = 4  # of the penalty: one lucky step can make an imitation's rare choice common
IMITATION_SPEEDUP = 3  # its hidden layers have formed, and need longer steps than the last one


def each_by_itself(config: Config, state: State, reports: Sequence[Report]) -> State:
    """Return `state` with each client's β adapted to its own KL."""
    betas = state.betas.copy()
    for report in reports:
        betas[report.client] = adapted_beta(config.ppo, betas[report.client], report.metrics["kl"])
    return replace(state, betas=betas)


def coordinated(config: Config, state: State, reports: Sequence[Report]) -> State:
    """Return `state` with one β and one rate, adapted to the aggregate of the clients' KLs."""
    pairs = [np.array([r.metrics["kl"], r.metrics.get("advantage_rms", 0) ** 2]) for r in reports]
    kl, square = aggregator_of(config.federation)(pairs, [r.steps for r in reports]).tolist()
    return at_one_pace(config, state, kl, square**0.5)


def at_one_pace(config: Config, state: State, kl: float, scale: float | None = None) -> State:
    """Return `state` with one β for all clients, adapted to `kl`.

    A coordinated fleet also gets one `scale` of advantages, and a rate that follows the KL. The
    penalty alone cannot hold the KL, as Adam's step is as long whatever the gradient's size.
    """
    beta = adapted_beta(config.ppo, state.betas[0], kl)
    state = replace(state, betas=np.full_like(state.betas, beta))
    if not config.federation.coordinates:
        return state
    too_far = kl > config.ppo.kl_target * KL_TOLERANCE
    share = state.pace.rate_share
    share = max(SLOWEST, share / SLOWDOWN) if too_far else min(1.0, share * SPEEDUP)
    return replace(state, pace=KLController(share, scale or None))


def adapted_beta(ppo: PPO, beta: float, kl: float) -> float:
    """Return β doubled or halved if `kl` is far from its target, as in the PPO paper."""
    if ppo.objective != "kl":
        return beta
    if kl > ppo.kl_target * KL_TOLERANCE:
        beta *= 2
    elif kl < ppo.kl_target / KL_TOLERANCE:
        beta /= 2
    return min(max(beta, ppo.min_beta), ppo.max_beta)


def local_rate(ppo: PPO, state: State, settings: Mapping[str, float]) -> dict[str, float]:
    """Return a client's `settings`, with the actor's rate cut to an imitation's small noise."""
    if not state.imitation:
        return dict(settings)
    scale = state.imitation.scale
    # SGD's gradient also grows as the noise shrinks, and Adam's step does not.
    share = scale**2 if ppo.optimizer == "sgd" else min(1.0, IMITATION_SPEEDUP * scale)
    return {**settings, "learning_rate": share * settings.get("learning_rate", ppo.learning_rate)}


def actor_share(federation: Federation, state: State) -> float:
    """Return the actor's share of the server's rate, which alone sets Adam's and Yogi's step."""
    if state.imitation and federation.server_optimizer != "sgd":
        return state.pace.rate_share * state.imitation.scale
    return state.pace.rate_share


def local_beta(state: State, client: int) -> float:
    """Return the KL penalty that `client` is sent."""
    is_stiffer = state.imitation and state.imitation.has_choices
    return float(state.betas[client]) * (CHOICES_STIFFNESS if is_stiffer else 1)


def with_imitations_scale(ppo: PPO, state: State, reports: Sequence[Report]) -> State:
    """Return `state` with the imitation's scale of steps corrected, if β cannot mend the KL."""
    assert state.imitation
    kl = median(report.metrics["kl"] for report in reports)
    scale = state.imitation.scale
    is_loosest = ppo.objective != "kl" or state.betas.min() <= ppo.min_beta
    if kl < ppo.kl_target / FAR_BELOW and is_loosest:
        scale = min(1.0, scale * SLOWDOWN)
    elif kl > ppo.kl_target * FAR_ABOVE:
        scale /= SLOWDOWN
    return replace(state, imitation=state.imitation._replace(scale=scale))
