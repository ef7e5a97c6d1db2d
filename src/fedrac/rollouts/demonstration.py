"""Record the controller at work, while a little noise shows how it recovers from mistakes.

The noise moves the action that is taken, and not the one that is recorded (Laskey et al., DART).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedrac.core.spaces.actions import BoxActions
from fedrac.models.policy import Policy
from fedrac.rollouts.steps import Rollout


def demonstration(
    simulator: Any,
    silent: Policy,
    exploration: Sequence[float],
    steps: int,
    rng: np.random.Generator,
    seed: int,
) -> Rollout:
    """A rollout whose draws are the controller's own actions.

    Args:
        simulator: As `open_controlled` gives it.
        silent: A policy whose outputs are zero, and which so proposes legal choices at random.
        exploration: For each part of an action, the noise's deviation or a random choice's chance.
        steps: The rollout's length.
        rng: The source of the noise.
        seed: For the first reset.
    """
    actions, noise = simulator.spaces.actions, silent.noise(rng, steps)
    draws: list[np.ndarray] = []
    if isinstance(actions, BoxActions):
        pushes = noise * np.array(exploration)
    else:
        pushes = rng.random((steps, len(exploration))) < exploration

    def disturb(own: Any, proposal: Any) -> Any:
        push = pushes[len(draws)]
        draws.append(actions.encode(own))
        if not push.any():
            return own
        if isinstance(actions, BoxActions):
            return actions.decode(draws[-1] + push).astype(own.dtype)
        return np.where(push.reshape(own.shape), proposal, own)[()]

    simulator.env.disturb = disturb
    rollout: Rollout = simulator.collect(silent, noise, seed)
    return rollout._replace(steps=rollout.steps._replace(draws=np.array(draws)))
