"""Adapt how far PPO's next round may move the policy to how far this one did."""

from collections.abc import Mapping
from statistics import median

import numpy as np

from fedrac.config import PPO, Config
from fedrac.core.arrays import Arrays
from fedrac.learners.protocol import MOST_STD, STEP_SCALE, Metrics, RoundMetrics

# An adaptive β follows the KL over its target, to this power, and within these factors a round.
BETA_POWER = 0.3
BETA_FACTORS = 0.2, 4.0
STILL = 1e-5  # a KL below this shows that there was nothing to learn from
# Within a round, the penalty stiffens from the first of these times the target to the second.
BRAKING = 1.2, 6.0
FARTHEST = 3  # times the target: the most that a round may move the policy on any client's steps
STAKES = 0.15, 2.0  # the least and the most that a client's stake multiplies its rate by
# of the server's rate
SLOWDOWN = 1.5
SPEEDUP = 1.2
SLOWEST = 1e-3
# times the KL's target
FAR_BELOW = 10
FAR_ABOVE = 3
CHOICES_STIFFNESS = 4  # of the penalty: one lucky step can make an imitation's rare choice common
IMITATION_SPEEDUP = 3  # its hidden layers have formed, and need longer steps than the last one

BETA_FACTOR = "beta_factor"  # the β of a client's last local rollout, over the one that it was sent


class KLController:
    """Reads PPO's memory at the coordinator, and works out the next.

    The memory has any of these. One that is missing has its first value.

    - "betas": each client's KL penalty, or a single one for all.
    - "rate_share": a coordinated fleet's share of the server's rate, for the actor.
    - "advantage_scale": the one scale of advantages in such a fleet.
    - "step_scale": the size of the actor's steps after an imitation, whose noise is small.
      A policy that starts at random has 1.
    - "most_std": the noise that such a start found to be safe.
    """

    def __init__(self, config: Config, has_choices: bool, memory: Arrays) -> None:
        self._config = config
        self._ppo = config.ppo
        self._has_choices = has_choices
        self._memory = memory
        self._rate_share = float(memory.get("rate_share", 1.0))
        self._step_scale = float(memory[STEP_SCALE]) if STEP_SCALE in memory else None
        is_one_learner = config.federation.mode == "pooled" or bool(config.privacy.name)
        self._has_one_beta = config.is_coordinated or is_one_learner

    def hyperparameters(self, client: int) -> Metrics:
        """Return the KL penalty that `client` is sent, and any scale for its advantages."""
        sent = {"beta": self._beta_of(client)}
        if self._step_scale and self._has_choices:
            sent["beta"] *= CHOICES_STIFFNESS
        for name in ("advantage_scale", MOST_STD):
            if name in self._memory:
                sent[name] = float(self._memory[name])
        return sent

    def local_settings(self, settings: Mapping[str, float]) -> Metrics:
        """Return a client's `settings`, with the actor's rate cut to an imitation's small noise."""
        if not (scale := self._step_scale):
            return dict(settings)
        # SGD's gradient also grows as the noise shrinks, and Adam's step does not.
        share = scale**2 if self._ppo.optimizer == "sgd" else min(1.0, IMITATION_SPEEDUP * scale)
        rate = settings.get("learning_rate", self._ppo.learning_rate)
        return {**settings, "learning_rate": share * rate}

    def actor_share(self) -> float:
        """Return the actor's share of the server's rate, which sets Adam's and Yogi's step."""
        if self._step_scale and self._config.federation.server_optimizer != "sgd":
            return self._rate_share * self._step_scale
        return self._rate_share

    def next_memory(self, metrics: RoundMetrics) -> Arrays:
        """Return the memory after a round that gave these `metrics`."""
        memory = {"betas": self._next_betas(metrics)}
        if self._config.is_coordinated:
            memory |= self._next_fleet_pace(metrics)
        if self._step_scale:
            scale = self._next_step_scale(self._step_scale, memory["betas"], metrics)
            memory[STEP_SCALE] = np.array(scale)
        if MOST_STD in self._memory:
            memory[MOST_STD] = self._memory[MOST_STD]
        return memory

    def _beta_of(self, client: int) -> float:
        betas = self._memory.get("betas", ())
        place = 0 if self._has_one_beta else client
        return float(betas[place]) if place < len(betas) else self._ppo.initial_beta

    def _next_betas(self, metrics: RoundMetrics) -> np.ndarray:
        """Adapt the fleet's β to the aggregate of the KLs, or each client's to its own KL."""
        if self._has_one_beta:
            kl = metrics.having("shared_kl").aggregate("shared_kl") or metrics.aggregate("kl")
            beta = self._beta_of(0) * (metrics.aggregate(BETA_FACTOR) or 1)
            return np.array([adapted_beta(self._ppo, beta, kl, metrics.number)])
        betas = np.full(self._config.population.clients or 1, self._ppo.initial_beta)
        known = self._memory.get("betas", ())
        betas[: len(known)] = known
        for client, own in metrics.by_client.items():
            beta = betas[client] * own.get(BETA_FACTOR, 1)
            betas[client] = adapted_beta(self._ppo, beta, own["kl"], metrics.number)
        return betas

    def _next_fleet_pace(self, metrics: RoundMetrics) -> Arrays:
        """Return a rate that follows the KL, and the fleet's scale of advantages.

        The penalty alone cannot hold the KL, as Adam's step is as long for any gradient. The
        adaptive learner's clients brake by themselves, which is enough under a plain average.
        """
        needs_pacing = not self._ppo.adaptive or self._config.federation.server_optimizer != "sgd"
        if needs_pacing and metrics.aggregate("kl") > self._ppo.kl_target * self._ppo.kl_tolerance:
            share = max(SLOWEST, self._rate_share / SLOWDOWN)
        else:
            share = min(1.0, self._rate_share * SPEEDUP)
        pace = {"rate_share": np.array(share)}
        if scale := metrics.aggregate("advantage_rms", power=2):
            pace["advantage_scale"] = np.array(scale)
        return pace

    def _next_step_scale(self, scale: float, betas: np.ndarray, metrics: RoundMetrics) -> float:
        """Correct an imitation's scale of steps, if β cannot mend the KL."""
        if self._config.privacy.epsilon:  # the noise on the KL would steer it
            return scale
        ppo = self._ppo
        kl = median(own["kl"] for own in metrics.by_client.values())
        is_loosest = ppo.objective != "kl" or betas.min() <= ppo.min_beta
        if kl < ppo.kl_target / FAR_BELOW and is_loosest:
            return min(1.0, scale * SLOWDOWN)
        if kl > ppo.kl_target * FAR_ABOVE:
            return scale / SLOWDOWN
        return scale


def adapted_beta(ppo: PPO, beta: float, kl: float, round_number: int = 1) -> float:
    """Return the next β, after a round that moved the policy by `kl`.

    Plain PPO doubles or halves it if `kl` is far from the target, and so overshoots by turns.
    """
    if ppo.objective != "kl":
        return beta
    target = ppo.kl_target_in(round_number)
    if ppo.adaptive:
        beta *= float(np.clip((kl / target) ** BETA_POWER, *BETA_FACTORS)) if kl > STILL else 1
    elif kl > target * ppo.kl_tolerance:
        beta *= 2
    elif kl < target / ppo.kl_tolerance:
        beta /= 2
    return min(max(beta, ppo.min_beta), ppo.max_beta)


def braked_beta(beta: float, kl: float, target: float) -> float:
    """Return the β for an exchange, once the round's earlier ones have moved the policy by `kl`."""
    lowest, highest = BRAKING
    return beta * (min(max(kl / target, lowest), highest) / lowest) ** 2


def shortened(received: np.ndarray, fitted: np.ndarray, kl: float, target: float) -> np.ndarray:
    """Return `fitted`, drawn back towards `received` if its `kl` from that is past the limit.

    The KL grows as the square of a step.
    """
    limit = FARTHEST * target
    if not kl > limit:
        return fitted
    return (received + (fitted - received) * (limit / kl) ** 0.5).astype(np.float32)


def stake(own_advantage_rms: float, fleets_advantage_rms: float) -> float:
    """Return the factor for a client's rate that gives it a say in proportion to its advantages.

    Adam's steps are as long for any gradient, so many contented clients would outvote one in need.
    """
    return float(np.clip(own_advantage_rms / fleets_advantage_rms, *STAKES))
