"""Step several copies of an environment, with one pass of the policy and one check for all."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fedrac.core.spaces.masks import masked
from fedrac.models.policy import Policy
from fedrac.rollouts.action_masks import has_action_masks, stacked_masks
from fedrac.rollouts.describe import needs_float64
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.randomness import seed_global_generators
from fedrac.rollouts.trajectory import Rollout, Scorekeeper, Trajectory, tally_of
from fedrac.rollouts.watchdog import watch

LARGEST_SQUARE = 1e76  # of a number that float32 holds


class Lockstep:
    """Steps several copies side by side."""

    def __init__(self, copies: Sequence[GymSimulator]) -> None:
        self.copies = copies
        self.spaces = copies[0].spaces
        self._keepers = [Scorekeeper() for _ in copies]
        self._asks = False  # whether the copies have action_masks, which shows after a reset
        self._seen: np.ndarray | None = None  # where the last call stopped

    def collect_each(
        self, policy: Policy, noises: Sequence[np.ndarray], seeds: Sequence[int]
    ) -> list[Rollout]:
        """Return each copy's rollout. The first ones may have one more row of noise."""
        copies = self.copies
        actions = self.spaces.actions
        counts = list(map(len, noises))
        actor = copies[0].make_actor(policy, len(copies))
        precision = policy.normalise.mean.dtype
        scores = side_by_side(noises)
        record = _Record(counts, self.spaces.observation_size)
        steps = [copy.env.step for copy in copies]
        may_mask = bool(copies[0].read_mask)
        seed_global_generators(seeds[0])
        with watch(copies[0].timeout) as still_alive:

            def take(step: Any, action: Any) -> Any:
                still_alive()
                return step(action)

            fresh = map(take, [copy.reset for copy in copies], seeds)
            record.seen[0] = list(fresh) if self._seen is None else self._seen
            self._asks = may_mask and has_action_masks(copies[0].env)
            for t, row in enumerate(scores):
                row += actor.step(record.seen[t].astype(precision), record.resets[t])
                if may_mask:
                    record.masks.append(stacked_masks([copy.mask for copy in copies]))
                    row[:] = masked(row, record.masks[-1])
                stepping = steps if t < counts[-1] else steps[: counts.count(counts[0])]
                results = list(map(take, stepping, actions.decode(row)))
                has_masks = may_mask and self._has_masks(results)
                if has_masks or not self._took_at_once(record, t, results):
                    self._take_each(record, t, results, seeds)
        self._seen = record.seen[counts, range(len(copies))]
        return record.rollouts(actions.draws(scores), precision, self._keepers)

    def _has_masks(self, results: list[Any]) -> bool:
        """Return whether a copy has a mask now, or had one that must be cleared."""
        with suppress(Exception):  # `_take_each` names any fault
            is_told = any("action_mask" in result[4] for result in results)
            return self._asks or is_told or any(copy.mask is not None for copy in self.copies)
        return True

    def _took_at_once(self, record: "_Record", t: int, results: list[Any]) -> bool:
        """Record the usual step, in which all are sound and none ends. Return whether it was."""
        with suppress(Exception):  # `_take_each` names any fault
            seen, rewards, terminated, truncated, _ = zip(*results, strict=True)
            if self.spaces.observation["kind"] != "Box":
                seen = tuple(map(self.copies[0].flatten, seen))
            after = record.seen[t + 1]
            paid = record.rewards[t]
            after[:] = np.array(seen).reshape(after.shape)
            paid[:] = rewards
            is_sound = np.vdot(after, after) + paid.dot(paid) < LARGEST_SQUARE
            return is_sound and not (any(terminated) or any(truncated))
        return False

    def _take_each(self, record: "_Record", t: int, results: list[Any], seeds: Any) -> None:
        for n, (copy, result) in enumerate(zip(self.copies, results, strict=False)):
            seen, record.rewards[t, n], *ends, info = copy.checked_step(result)
            if any(ends):
                record.ends[:, t, n] = ends
                record.resets[t + 1, n] = True
                record.endings[n][t] = (seen, tally_of(info))
                seen = copy.reset(copy.later_seed(seeds[n], len(record.endings[n])))
            elif copy.read_mask:
                copy.mask = copy.read_mask(info)
            record.seen[t + 1, n] = seen


class _Record:
    """Arrays of [steps, copies]."""

    def __init__(self, counts: list[int], size: int) -> None:
        self.counts = counts
        shape = (counts[0], len(counts))
        self.seen = np.zeros((counts[0] + 1, len(counts), size))
        self.rewards = np.zeros(shape)
        self.ends = np.zeros((2, *shape), bool)
        self.resets = np.zeros(self.seen.shape[:2], bool)
        self.resets[0] = True
        self.masks: list[Any] = []
        self.endings: list[dict[int, Any]] = [{} for _ in counts]  # last observations and tallies

    def rollouts(self, draws: Any, precision: Any, keepers: list[Scorekeeper]) -> list[Rollout]:
        dtype = np.float64 if needs_float64(self.seen[:, 0]) else precision
        masks = stacked_masks(self.masks)
        rollouts = []
        for n, (count, endings) in enumerate(zip(self.counts, self.endings, strict=True)):
            seen = self.seen[: count + 1, n].astype(dtype)
            own = (slice(count), n)
            after = seen[1:].copy()
            ends = self.ends[:, :count, n]
            for t, (last, _) in endings.items():
                after[t] = last
            steps = Trajectory(seen[:-1], draws[own], self.rewards[own], after, *ends)
            episodes = keepers[n].episodes(steps, [tally for _, tally in endings.values()])
            rollouts.append(Rollout(steps, episodes, masks=None if masks is None else masks[own]))
        return rollouts


def side_by_side(noises: Sequence[np.ndarray]) -> np.ndarray:
    """Return the noises as [steps, copies, outputs], with zeros for a copy's missing step."""
    rows = np.zeros((len(noises[0]), len(noises), noises[0].shape[1]), np.float32)
    for copy, noise in enumerate(noises):
        rows[: len(noise), copy] = noise
    return rows
