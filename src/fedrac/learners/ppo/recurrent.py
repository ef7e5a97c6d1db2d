"""Fit a network that has memory, on short sequences of a rollout's steps."""

from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from fedrac.learners.ppo.fits import Engine, FitPlan
from fedrac.models.networks import Layout
from fedrac.models.passes import SEQUENCE_LENGTH, Sequences, unroll
from fedrac.rollouts.trajectory import Trajectory


class RecurrentEngine(Engine):
    """An Engine whose sequences start from the states that the `received` weights had there."""

    def __init__(self, plan: FitPlan, steps: Trajectory, received: np.ndarray) -> None:
        super().__init__(plan, steps)
        self._received = received
        self._unrolled_weights: np.ndarray | None = None

    @cached_property
    def inputs(self) -> Sequences:
        _, after = self._unrolled(self._received)
        before = np.concatenate([self.plan.layout.network.initial_state(1), after[:-1]])
        return jax.device_put(Sequences(self.steps.observations, self.steps.resets, before))

    def values(self, critic: np.ndarray) -> np.ndarray:
        outputs, _ = self._unrolled(critic)
        return outputs[:, 0]

    def values_after(self, critic: np.ndarray, ends: np.ndarray) -> np.ndarray:
        _, states = self._unrolled(critic)
        last_seen = self.steps.next_observations[ends]
        no_resets = np.zeros(len(last_seen), bool)
        outputs, _ = self.plan.layout.unpack(critic).apply(states[ends], last_seen, no_resets)
        return np.asarray(outputs)[:, 0]

    def minibatches(self, rng: np.random.Generator, batch_size: int, epochs: int) -> np.ndarray:
        """Return the steps' indices, one minibatch a row, in runs of consecutive steps."""
        samples = len(self.steps.rewards)
        batch_size = min(batch_size, samples)
        length = min(SEQUENCE_LENGTH, batch_size)
        per_batch = batch_size // length
        used = per_batch * (samples // batch_size)
        firsts = []
        for _ in range(epochs):
            offset = rng.integers(samples % length + 1)  # so that every step has its chance
            firsts.append(offset + length * rng.permutation(samples // length)[:used])
        rows = np.array(firsts)[..., None] + np.arange(length)
        return rows.astype(np.int32).reshape(-1, per_batch * length)

    def _unrolled(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs at each of the rollout's steps, and the state after each.

        The same weights are asked about several times in a row, so the last result is kept.
        """
        if weights is not self._unrolled_weights:
            steps = self.steps
            outputs, states = _unroll(self.plan.layout, weights, steps.observations, steps.resets)
            self._unrolled_weights = weights
            self._last_unrolled = np.asarray(outputs)[:, 0], np.asarray(states)[:, 0]
        return self._last_unrolled


@partial(jax.jit, static_argnums=0)
def _unroll(layout: Layout, weights: Any, observations: Any, resets: Any) -> tuple[Any, Any]:
    state = layout.network.initial_state(1)
    return unroll(layout.unpack(weights), state, observations[:, None], resets[:, None])
