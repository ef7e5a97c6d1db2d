"""Shake a policy's actions for many steps at a time, to find a reward that its noise would miss.

A disturbance is no part of the policy. It is drawn beforehand, whatever happens, and a learner
takes it for a part of the environment, like a gust of wind. So the loss scores only the policy's
own independent noise, and a policy gains nothing by predicting the disturbance.
"""

from typing import TYPE_CHECKING

import numpy as np

from fedrac.models.policy import Policy
from fedrac.rollouts.trajectory import Rollout

if TYPE_CHECKING:  # it imports Gymnasium, which a coordinator goes without
    from fedrac.rollouts.simulator import Simulator

DISTURBANCE = "disturbance"  # the hyperparameter that gives its strength, from 0 to 1

# Continuous actions get a push, in deviations of the policy's own noise.
STRONGEST_PUSH = 2.0
WEAKEST_PUSH = 0.7  # keeps a margin, or the policy would only just reach what it has found
CORRELATION = 0.9

# Choices are taken over for spells, from which the policy learns nothing. So are the numbers of a
# policy with memory, as it would soon learn to cancel a lasting push.
MOST_IMPOSED = 0.5  # of the steps
MEAN_SPELLS = 6, 6, 24  # steps. Each rollout draws one, as machines differ in how fast they swing
OVERRULING = 1e4  # times a draw of noise, this outweighs any score
SPELLS_PUSH = 3.0  # in deviations of the policy's own noise
WEAKEST_SPELLS = 0.4  # of their full strength, for the same margin as WEAKEST_PUSH


def collect_disturbed(
    simulator: "Simulator",
    policy: Policy,
    noise: np.ndarray,
    seed: int,
    strength: float,
    rng: np.random.Generator,
) -> Rollout:
    """Take a step for each row of the policy's `noise`, under a disturbance of that `strength`."""
    steps = len(noise)
    actions = policy.spaces.actions
    if not actions.stds:
        imposed, held = _spells(policy, steps, strength, rng)
        overruled = np.where(imposed[:, None], OVERRULING * held, noise)
        return simulator.collect(policy, overruled, seed).with_imposed(imposed)
    if policy.network.architecture.has_memory:
        imposed, held = _spells(policy, steps, max(strength, WEAKEST_SPELLS), rng)
        push = SPELLS_PUSH * np.sign(held) * imposed[:, None]
        push[:, : actions.stds] *= np.exp(policy.log_std)
        return _pushed(simulator, policy, noise, push, seed).with_imposed(imposed)
    size = max(STRONGEST_PUSH * strength, WEAKEST_PUSH)
    return _pushed(simulator, policy, noise, size * policy.noise(rng, steps, CORRELATION), seed)


def _spells(
    policy: Policy, steps: int, strength: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each step is taken over, and a draw of noise that lasts for its spell."""
    spells = np.cumsum(rng.random(steps) < 1 / rng.choice(MEAN_SPELLS))
    imposed = (rng.random(steps + 1) < MOST_IMPOSED * strength)[spells]
    return imposed, policy.noise(rng, steps + 1)[spells]


def _pushed(
    simulator: "Simulator", policy: Policy, noise: np.ndarray, push: np.ndarray, seed: int
) -> Rollout:
    numbers = policy.spaces.actions.stds
    push[:, numbers:] = 0  # any choices beside the numbers are left to the policy
    rollout = simulator.collect(policy, noise + push, seed)
    own_actions = rollout.steps.raw_actions.copy()
    own_actions[:, :numbers] -= push[:, :numbers]
    return rollout.scored_as(own_actions)


def with_fresh_noise(rollout: Rollout, noise: np.ndarray, correlation: float) -> Rollout:
    """Return `rollout` as if the policy had drawn only the new part of its correlated `noise`.

    The rest becomes a disturbance. A policy with memory can tell it from the steps before, and
    would diverge if it were rewarded for that.

    Args:
        rollout: Has a step for each row of `noise`.
        noise: That of the actions' numbers.
        correlation: Between one step's noise and the next.
    """
    fresh = (noise[1:] - correlation * noise[:-1]) / (1 - correlation**2) ** 0.5
    own_actions = rollout.steps.raw_actions.copy()
    own_actions[1:, : noise.shape[1]] += fresh - noise[1:]
    return rollout.scored_as(own_actions)
