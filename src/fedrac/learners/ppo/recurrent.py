"""Fit a network that has memory, on short sequences of a rollout's steps."""

from functools import cached_property

import jax
import numpy as np

from fedrac.core.spaces.actions import Actions
from fedrac.learners.inputs import as_sequence, next_observations_of, unrolled, with_states
from fedrac.learners.ppo.fits import Engine, FitPlan
from fedrac.models.passes import SEQUENCE_LENGTH, Sequences
from fedrac.rollouts.trajectory import Rollout


class RecurrentEngine(Engine):
    """An Engine whose sequences start from the states that the `received` weights had there."""

    def __init__(
        self, plan: FitPlan, rollout: Rollout, actions: Actions, received: np.ndarray
    ) -> None:
        super().__init__(plan, rollout)
        sequence = as_sequence(rollout, actions, plan.layout, plan.network == "actor")
        self._sequence = jax.device_put(sequence)
        self._received = received
        self._unrolled_weights: np.ndarray | None = None

    @cached_property
    def inputs(self) -> Sequences:
        _, states_after = self._unrolled(self._received)
        return with_states(self._sequence, states_after)

    def values(self, critic: np.ndarray) -> np.ndarray:
        outputs, _ = self._unrolled(critic)
        return outputs[:, 0]

    def values_after(self, critic: np.ndarray, ends: np.ndarray) -> np.ndarray:
        _, states = self._unrolled(critic)
        last_seen = next_observations_of(self.rollout, ends)
        no_resets = np.zeros(len(ends), bool)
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
            outputs, states = unrolled(self.plan.layout, weights, self._sequence)
            self._unrolled_weights = weights
            self._last_unrolled = np.asarray(outputs), np.asarray(states)
        return self._last_unrolled
