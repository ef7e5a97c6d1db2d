"""A scaled rollout's steps as a network takes them: with any pixels, and any memory's states."""

from functools import partial
from typing import Any

import jax
import numpy as np

from fedrac.core.spaces.actions import Actions, action_encoder
from fedrac.models.networks import Layout, WithPixels
from fedrac.models.passes import Sequences, unroll
from fedrac.rollouts.trajectory import Rollout


def observations_of(rollout: Rollout) -> Any:
    """Return each step's observation."""
    numbers = rollout.steps.observations
    return numbers if rollout.pixels is None else WithPixels(numbers, rollout.pixels)


def next_observations_of(rollout: Rollout, steps: np.ndarray) -> Any:
    """Return the true next observation of each of the numbered `steps`."""
    numbers = rollout.steps.next_observations[steps]
    if rollout.pixels is None:
        return numbers
    last = rollout.last_pixels
    pixels = [last[step] if step in last else rollout.pixels[step + 1] for step in steps.tolist()]
    return WithPixels(numbers, np.array(pixels))


def rows_of(inputs: Any, rows: Any) -> Any:
    """Return some rows of an array, of `WithPixels` or of `Sequences`."""
    return jax.tree.map(lambda array: array[rows], inputs)


def as_sequence(rollout: Rollout, actions: Actions, layout: Layout, is_actor: bool) -> Sequences:
    """Return the steps as one sequence, which has states only where the actor resumed one.

    A critic does not act, so it has no state to resume. Its memory begins afresh there.
    """
    resets = rollout.steps.resets
    resumed = np.zeros_like(resets)
    states = np.array(layout.network.initial_state(len(resets)), np.float32)
    if is_actor:
        for step, state in rollout.resumed.items():
            resumed[step] = True
            states[step] = state
    taken = action_encoder(actions)(rollout.actions_taken).astype(np.float32)
    return Sequences(observations_of(rollout), taken, resets & ~resumed, resumed, states)


@partial(jax.jit, static_argnums=0)
def unrolled(layout: Layout, weights: Any, sequence: Sequences) -> tuple[jax.Array, jax.Array]:
    """Return the outputs at each step of `sequence`, and the state after each step's action."""
    return unroll(layout.unpack(weights), sequence)


def with_states(sequence: Sequences, states_after: Any) -> Sequences:
    """Return `sequence` with the state before each step, at which a shorter one can begin."""
    before = np.where(sequence.resumed[:, None], sequence.states, np.roll(states_after, 1, 0))
    return sequence._replace(states=jax.device_put(before))
