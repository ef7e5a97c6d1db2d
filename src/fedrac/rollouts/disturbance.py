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

# Choices are taken over for a while.
MOST_IMPOSED = 0.5  # of the steps
MEAN_SPELLS = 6, 6, 24  # steps. Each rollout draws one, as machines differ in how fast they swing
OVERRULING = 1e4  # times a draw of noise, this outweighs any score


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
    if not (numbers := policy.spaces.actions.stds):
        spells = np.cumsum(rng.random(steps) < 1 / rng.choice(MEAN_SPELLS))
        imposed = (rng.random(steps + 1) < MOST_IMPOSED * strength)[spells]
        held = OVERRULING * policy.noise(rng, steps + 1)[spells]
        rollout = simulator.collect(policy, np.where(imposed[:, None], held, noise), seed)
        return rollout._replace(imposed=imposed)
    size = max(STRONGEST_PUSH * strength, WEAKEST_PUSH)
    push = size * policy.noise(rng, steps, CORRELATION)
    push[:, numbers:] = 0  # any choices beside the numbers are left to the policy
    rollout = simulator.collect(policy, noise + push, seed)
    own_actions = rollout.steps.raw_actions.copy()
    own_actions[:, :numbers] -= push[:, :numbers]
    return rollout._replace(steps=rollout.steps._replace(raw_actions=own_actions))
