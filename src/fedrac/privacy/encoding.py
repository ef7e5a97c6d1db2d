"""What a site adds to a masked sum, and the whole fleet's report that the sum gives.

Many numbers travel as one integer, so that the sum of such integers holds each one's exact sum.

A site that has nothing to add to a lane, as when it finished no episode, adds noise. If it added
zero, the lane would be the sum of fewer sites than the group, or of one.

Each number has a lane, which is shifted to be positive, with room for every site's. The weights'
lanes are narrow. Those of moments and metrics are wide, as nothing is known of their size.
"""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import islice

import numpy as np

from fedrac.config import Config
from fedrac.core.moments import WIDEST, Moments, Statistics
from fedrac.federation.outcomes import Report
from fedrac.federation.start_tasks import Demonstrate, Imitate, StartTask, Trial
from fedrac.federation.tasks import Calibrate, PolicyTask, Train
from fedrac.learners.registry import learner_class
from fedrac.rollouts.trajectory import LEGAL_ACTIONS, sent_tallies

PER_EPISODE = ("return", "episode_length", "early_terminations")
COUNTS = ("episodes", "unfinished", "odd_clients", LEGAL_ACTIONS)
STEPS_UNIT = 2048  # keeps a change times its steps near the size of the change

MOST_SITES = 255
# For each kind of lane: its bytes, the integer that stands for 1, and the one that stands for 0.
NARROW = 8
NARROW_UNIT = 2**32
NARROW_SHIFT = 2**55
WIDE = 48
WIDE_UNIT = 2**128
WIDE_SHIFT = 2**375


class SumEncoding:
    """The lanes for one task, in an order that both ends work out from it."""

    def __init__(self, config: Config, task: PolicyTask) -> None:
        self.task = task
        self.shared = task.statistics
        self.sizes = {name: task.weights[name].size for name in sorted(task.networks)}
        self.narrow = sum(self.sizes.values())
        is_a_starts = isinstance(task, StartTask)
        plays = task.ends_round and not isinstance(task, Calibrate | Trial | Imitate)
        per_step = learner_class(config).metrics if task.exchange.last and not is_a_starts else {}
        self.means = [name for network in self.sizes for name in per_step.get(network, ())]
        self.means += task.own_metrics if task.exchange.last else ()
        self.per_episode = [*PER_EPISODE, *sent_tallies(config.safety.limited)] if plays else []
        self.means += self.per_episode
        self.counts = COUNTS if plays else ()
        has_moments = task.ends_round and isinstance(task, Calibrate | Train | Demonstrate)
        self.readings = (self.shared.observations.mean.size + 1) * has_moments  # and the return
        self.action_parts = len(task.exploration) if isinstance(task, Demonstrate) else 0
        self._first_reading = 2 + 2 * len(self.means) + len(self.counts) + 4 * self.action_parts
        wide = self._first_reading + 3 * self.readings
        self.size = packed_size(self.narrow, wide)

    def of(self, report: Report) -> bytes:
        """Return the number that a site adds for its `report`."""
        steps = report.steps
        metrics = _with_counts(report)
        changes = [report.changes[network].astype(np.float64) for network in self.sizes]
        wide = [Fraction(1), Fraction(steps)]
        for name in self.means:
            weight = int(metrics["episodes"]) if name in self.per_episode else steps
            weight = max(1, weight)  # an evaluation counts no steps, so its clients weigh alike
            if name in metrics or (name.startswith("tally/") and "return" in metrics):
                wide += [Fraction(weight), weight * Fraction(metrics.get(name, 0)) ** _power(name)]
            else:
                wide += [noise(), noise()]
        wide += [Fraction(metrics[name]) for name in self.counts]
        for moments in filter(None, [report.actions, report.log_scales]):
            for mean, variance in zip(
                moments.mean.tolist(), moments.variance.tolist(), strict=True
            ):
                wide += _moment_sums(steps, mean, variance)
        if self.readings and report.statistics:
            for mean, variance, is_far in _against(self.shared, report.statistics):
                wide += [noise(), noise()] if is_far else _moment_sums(steps, mean, variance)
                wide.append(Fraction(is_far))
        return pack(np.concatenate([[], *changes]) * (steps / STEPS_UNIT), wide)

    def without_noise(self, total: bytes, sites: int) -> bytes | None:
        """Return a group's `total`, fit to be added to other groups'.

        A mean that was hidden by noise gets no weight, and such moments become the shared ones.
        The result is None if the masks did not cancel.
        """
        _, wide = unpack(total, self.narrow, sites)
        if wide[0] != sites:
            return None
        for at in range(2, 2 + 2 * len(self.means), 2):
            if is_noise(wide[at]):
                wide[at : at + 2] = Fraction(0), Fraction(0)
        shared = _against(self.shared, self.shared) if self.readings else []
        for reading, (mean, variance, _) in enumerate(shared):
            at = self._first_reading + 3 * reading
            if wide[at + 2]:
                wide[at : at + 2] = _moment_sums(int(wide[1]), mean, variance)
        return with_wide(total, wide, sites)

    def report(self, total: bytes, sites: int) -> Report | None:
        """Return the report of one client that had taken all the steps, if `total` fits."""
        if len(total) != self.size:
            return None
        narrow, wide = unpack(total, self.narrow, sites)
        lanes = iter(wide)
        metrics = {}
        changes = {}
        if next(lanes) != sites:
            return None
        steps = int(next(lanes))
        for name, size in self.sizes.items():
            changes[name] = narrow[:size] * (STEPS_UNIT / steps)
            narrow = narrow[size:]
        for name in self.means:
            weight = next(lanes)
            weighted = next(lanes)
            if weight and (weighted or name != "tally/cut"):
                metrics[name] = float(weighted / weight) ** (1 / _power(name))
        metrics |= {name: float(next(lanes)) for name in self.counts}
        for name in ("odd_clients", LEGAL_ACTIONS):
            if metrics.get(name) == 0:
                del metrics[name]
        report = self.task.answer(steps=steps, changes=changes, metrics=metrics)
        if self.action_parts:
            actions, log_scales = (
                _moments_of(list(islice(lanes, 2 * self.action_parts)), 2, steps) for _ in range(2)
            )
            report = replace(report, actions=actions, log_scales=log_scales)
        if self.readings:
            report = replace(report, statistics=self._pooled(list(lanes), steps, sites))
        return report

    def _pooled(self, lanes: list[Fraction], steps: int, sites: int) -> Statistics:
        """Return the summed moments. Where most sites lie out of reach, the scale widens."""
        moments = _moments_of(lanes, 3, steps)
        mean = moments.mean
        widening = WIDEST**2 * (1 + self.shared.observations.count / steps)
        variance = moments.variance * np.where(
            2 * np.array(lanes[2::3], float) > sites, widening, 1
        )
        return Statistics(
            Moments(steps, mean[:-1], variance[:-1]),
            Moments(steps, np.asarray(mean[-1]), np.asarray(variance[-1])),
        )


def _moments_of(lanes: list[Fraction], stride: int, steps: int) -> Moments:
    """Undo `_moment_sums`, for pairs of sums that begin at every `stride` lanes."""
    means = [first / steps for first in lanes[::stride]]
    seconds = lanes[1::stride]
    variances = [second / steps - mean**2 for second, mean in zip(seconds, means, strict=True)]
    return Moments(steps, np.array(means, float), np.array(variances, float).clip(0))


def _power(name: str) -> int:
    return 2 if name.endswith("_rms") else 1


def _with_counts(report: Report) -> dict[str, float]:
    metrics = {"episodes": 0.0} | report.metrics
    return metrics | {
        "unfinished": float("return" not in metrics),
        "odd_clients": float(any(odd.kind != "glitch" for odd in report.anomalies)),
        LEGAL_ACTIONS: float(LEGAL_ACTIONS in metrics),
    }


def _moment_sums(steps: int, mean: float, variance: float) -> list[Fraction]:
    """Return the sum of the samples, and the sum of their squares."""
    first = Fraction(mean)
    return [steps * first, steps * (Fraction(variance) + first**2)]


def _against(shared: Statistics, own: Statistics) -> list[tuple[float, float, bool]]:
    """Return each of the `own` means and variances, and whether it would ruin the shared scale."""
    found: list[tuple[float, float, bool]] = []
    for theirs, ours in ((shared.observations, own.observations), (shared.returns, own.returns)):
        reach = ours.variance + (ours.mean - theirs.mean) ** 2
        far = theirs.has_scale & (reach > WIDEST**2 * theirs.variance)
        parts = ours.mean, ours.variance, far
        found += zip(*(np.ravel(part).tolist() for part in parts), strict=True)
    return found


class Overflow(ValueError):
    pass


def packed_size(narrow: int, wide: int) -> int:
    return NARROW * narrow + WIDE * wide


def pack(narrow: np.ndarray, wide: Sequence[Fraction]) -> bytes:
    """Return one site's numbers as the bytes of one integer, or raise Overflow."""
    steps = np.rint(narrow * NARROW_UNIT)
    lanes = [round(number * WIDE_UNIT) for number in wide]
    if not (np.abs(steps) < NARROW_SHIFT).all():
        limit = NARROW_SHIFT // NARROW_UNIT
        raise Overflow(f"a weight changes by over {limit:,}, which overflows the masked sum")
    if any(abs(lane) >= WIDE_SHIFT for lane in lanes):
        raise Overflow("a moment or a metric is so large that it overflows the masked sum")
    head = (steps.astype(np.int64) + NARROW_SHIFT).astype("<u8").tobytes()
    return head + _wide_bytes(lanes, 1)


def noise() -> Fraction:
    """Return a random number so large that it hides whatever else is added to its wide lane."""
    return Fraction(WIDE_SHIFT // 2 + secrets.randbelow(WIDE_SHIFT // 2), WIDE_UNIT)


def is_noise(lane: Fraction) -> bool:
    return lane >= WIDE_SHIFT // 4 // WIDE_UNIT


def with_wide(total: bytes, wide: Sequence[Fraction], sites: int) -> bytes:
    """Return the `total` of so many `sites`' integers, with other sums in its wide lanes."""
    head = total[: len(total) - WIDE * len(wide)]
    return head + _wide_bytes([round(number * WIDE_UNIT) for number in wide], sites)


def unpack(total: bytes, narrow: int, sites: int) -> tuple[np.ndarray, list[Fraction]]:
    """Return the narrow and the wide sums in the `total` of so many `sites`' integers."""
    steps = (np.frombuffer(total, "<u8", narrow) - np.uint64(sites * NARROW_SHIFT)).view(np.int64)
    starts = range(NARROW * narrow, len(total), WIDE)
    lanes = (int.from_bytes(total[at : at + WIDE], "little") - sites * WIDE_SHIFT for at in starts)
    return steps / NARROW_UNIT, [Fraction(lane, WIDE_UNIT) for lane in lanes]


def _wide_bytes(lanes: Sequence[int], sites: int) -> bytes:
    return b"".join((lane + sites * WIDE_SHIFT).to_bytes(WIDE, "little") for lane in lanes)
