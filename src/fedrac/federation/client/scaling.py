"""Scale a client's raw steps by the statistics that it was sent, and measure new ones."""

from dataclasses import replace

import numpy as np

from fedrac.config import Config
from fedrac.core.moments import WIDEST, Moments, Statistics
from fedrac.federation.client.outliers import (
    observation_moments,
    reward_anomalies,
    winsorised_rewards,
)
from fedrac.federation.outcomes import MAX_ANOMALIES, Report
from fedrac.federation.tasks import PolicyTask
from fedrac.learners.advantages import discounted_returns
from fedrac.learners.registry import policy_of
from fedrac.models.policy import Policy, with_context
from fedrac.rollouts.trajectory import Rollout, Trajectory

FAINTEST = 300  # high, as a policy that has yet to find a prize earns very little too
WILD_REWARD = (
    "a reward took a value far from all its others. It is kept out of the rewards' scale. "
    "Check what the reward is worked out from."
)


def policy_from(config: Config, task: PolicyTask, rounds_done: int) -> Policy:
    """Return the policy that `task` brings, with the client's context built in."""
    policy = policy_of(config, task.spaces, task.weights["actor"], task.statistics, rounds_done)
    return with_context(policy, task.context)


def scaled(config: Config, task: PolicyTask, policy: Policy, rollout: Rollout) -> Rollout:
    """Return the rollout as the networks see it: normalised, and with its context."""
    steps = rollout.steps
    mdp = rollout.mdp
    scale = reward_scale(config, task, rollout.steps)
    limit = config.ppo.reward_clip or np.inf
    seen = steps._replace(
        observations=rollout.inputs(policy.normalise(steps.observations)),
        next_observations=rollout.inputs(policy.normalise(steps.next_observations)),
        rewards=(steps.rewards / scale).clip(-limit, limit),
    )
    return rollout._replace(steps=seen, mdp=mdp and mdp._replace(rewards=mdp.rewards / scale))


def reward_scale(config: Config, task: PolicyTask, steps: Trajectory) -> float:
    """Return the shared scale, or this rollout's own where its rewards are of another size.

    Far larger rewards would drown the other clients' updates, and far smaller ones teach nothing.
    """
    if not config.ppo.normalise_rewards:
        return 1.0
    shared = task.statistics.returns
    own = Moments.of(_earnings(config, steps))
    sent = float(shared.scale)
    if not own.has_scale:
        return sent if shared.has_scale else abs(float(own.mean)) or sent
    is_other_size = not sent / FAINTEST <= own.scale <= WIDEST * sent
    return float(own.scale) if is_other_size or not shared.has_scale else sent


def with_moments(config: Config, task: PolicyTask, steps: Trajectory, report: Report) -> Report:
    """Return `report` with the moments of `steps`, and any anomalies in those that are used."""
    observations, odd = observation_moments(steps.observations, task.statistics.observations)
    rewards = winsorised_rewards(steps.rewards, steps.terminated, task.statistics.returns)
    earnings = _earnings(config, steps._replace(rewards=rewards))
    ppo = config.ppo
    anomalies = odd if ppo.normalise_observations else []
    anomalies += (
        reward_anomalies(earnings, task.statistics.returns) if ppo.normalise_rewards else []
    )
    is_wild = ppo.normalise_rewards and rewards is not steps.rewards
    return replace(
        report,
        statistics=Statistics(observations, Moments.of(earnings)),
        anomalies=tuple(anomalies[:MAX_ANOMALIES]),
        warnings=(*report.warnings, WILD_REWARD) if is_wild else report.warnings,
    )


def _earnings(config: Config, steps: Trajectory) -> np.ndarray:
    """Return the rewards or the discounted returns: whichever sets the rewards' scale."""
    per_step = config.ppo.reward_scale == "per-step"
    return steps.rewards if per_step else discounted_returns(steps, config.ppo.gamma)
