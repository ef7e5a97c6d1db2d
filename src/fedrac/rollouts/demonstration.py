"""Record the controller at work, with a little noise on its actions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedrac.core.spaces.actions import BoxActions
from fedrac.models.built_in import silenced
from fedrac.models.policy import Policy
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.ongoing import within_one_episode
from fedrac.rollouts.trajectory import Rollout


def demonstration(
    simulator: GymSimulator,
    policy: Policy,
    exploration: Sequence[float],
    rng: np.random.Generator,
    steps: int,
    seed: int,
    one_episode: bool = False,
) -> Rollout:
    """Return the controller's steps, in which noise shows how it recovers from mistakes.

    The noise moves the action that is taken, and not the recorded one (Laskey et al., DART).

    Args:
        simulator: As `open_controlled` gives it.
        policy: Any that fits the environment.
        exploration: For each part of an action, the noise's deviation or a random choice's chance.
        rng: The source of the noise.
        steps: The rollout's length.
        seed: For the first reset.
        one_episode: Whether to stop sooner, where the episode ends.
    """
    actions: Any = simulator.spaces.env_actions
    silent = replace(policy, network=silenced(policy.network))  # it proposes random legal choices
    noise = silent.noise(rng, steps)
    raw_actions: list[np.ndarray] = []
    if isinstance(actions, BoxActions):
        precision: Any = np.float64  # a dose may be a millionth of a pump's range
        pushes = noise * np.array(exploration)
    else:
        precision = np.int64
        pushes = rng.random((steps, len(exploration))) < exploration

    def disturb(own: Any, proposal: Any) -> Any:
        push = pushes[len(raw_actions)]
        raw_actions.append(actions.encode(np.ravel(own).astype(precision)))
        if not push.any():
            return own
        if isinstance(actions, BoxActions):
            return actions.decode(raw_actions[-1] + push).astype(own.dtype)
        return np.where(push.reshape(own.shape), proposal, own)[()]

    simulator.machine.disturb = disturb
    rows = within_one_episode(simulator, noise) if one_episode else noise
    rollout = simulator.collect(silent, rows, seed)
    return rollout._replace(steps=rollout.steps._replace(raw_actions=np.array(raw_actions)))
