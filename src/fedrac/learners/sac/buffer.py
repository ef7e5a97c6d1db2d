"""A client's replay buffer: its latest raw steps, which are scaled only as they are drawn."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from fedrac.core.arrays import Arrays
from fedrac.core.errors import BadInput
from fedrac.core.spaces import Spaces
from fedrac.rollouts.trajectory import Rollout

MAX_BYTES = 1_000_000_000  # of one client's buffer


class Buffer(NamedTuple):
    """Steps, with the oldest first. Its arrays are the client's state."""

    observations: np.ndarray
    context: np.ndarray  # the same in every row, except for the pooled learner
    actions: np.ndarray  # as the environment got them, with −1 and 1 for their bounds
    rewards: np.ndarray
    next_observations: np.ndarray
    terminated: np.ndarray
    costs: np.ndarray  # a column for each limit, as in a Rollout. A log has none

    @classmethod
    def of(cls, rollout: Rollout, limits: np.ndarray) -> Self:
        """Return a raw rollout's steps, with each action clipped at ± its `limits`."""
        steps = rollout.steps
        no_columns = np.zeros((len(steps.rewards), 0), np.float32)
        return cls(
            steps.observations,
            no_columns if rollout.context is None else rollout.context,
            rollout.actions_taken.clip(-limits, limits).astype(np.float32),
            steps.rewards.astype(np.float32),
            steps.next_observations,
            steps.terminated,
            no_columns if rollout.costs is None else rollout.costs.astype(np.float32),
        )

    def after(self, stored: Mapping[str, np.ndarray], capacity: int) -> Self:
        """Return the latest `capacity` steps of any `stored` buffer and then of this one."""
        arrays = self._asdict().items()
        joined = (np.concatenate([stored.get(name, new[:0]), new]) for name, new in arrays)
        return type(self)(*(array[-capacity:] for array in joined))

    def to_arrays(self) -> Arrays:
        return self._asdict()

    def paying(self, rewards: np.ndarray) -> Self:
        """Return the steps with these `rewards`, without those for which they are not known."""
        is_known = ~np.isnan(rewards)
        if not is_known.any():
            return self._replace(rewards=np.zeros_like(rewards))
        return type(self)(*(array[is_known] for array in self._replace(rewards=rewards)))

    def draw(self, rng: np.random.Generator, count: int, latest: int | None = None) -> Self:
        """Return `count` random steps: of all, or of so many of the `latest`."""
        size = len(self.rewards)
        rows = rng.integers(size - min(size, latest or size), size, count)
        return type(self)(*(array[rows] for array in self))


def bytes_for_a_step(spaces: Spaces) -> int:
    """Return a step's size in a buffer, if its readings are float32."""
    return 4 * (spaces.observation_size + spaces.input_size + spaces.actions.outputs + 1) + 1


def check_size(capacity: int, spaces: Spaces) -> None:
    """Raise BadInput if a full buffer would be too large."""
    each = bytes_for_a_step(spaces)
    if capacity * each > MAX_BYTES:
        raise BadInput(
            f"A client's buffer would take {capacity * each / 1e9:.2g} GB, and the limit is "
            f"{MAX_BYTES / 1e9:g}. Set sac.buffer to {MAX_BYTES // each:,} or fewer."
        )
