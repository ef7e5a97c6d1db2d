"""What a site adds to a masked sum, and the whole fleet's report that the sum gives.

Nothing is summed twice in a round, as two sums with and without a site would give it away.
"""

from fractions import Fraction

import numpy as np

from fedrac.core.moments import WIDEST, Moments, Statistics
from fedrac.federation.messages import Report, Task
from fedrac.federation.privacy.fixed_point import pack, packed_size, unpack
from fedrac.rollouts.steps import LEGAL_ACTIONS

PER_STEP = {
    "actor": ("kl", "entropy", "advantage_rms"),
    "critic": ("critic_loss", "explained_variance", "advantage_correlation"),
}
PER_EPISODE = ("return", "episode_length", "early_terminations", "tally/cut", "tally/collisions")
COUNTS = ("episodes", "unfinished", "odd_clients", LEGAL_ACTIONS)
POWERS = {"advantage_rms": 2}
STEPS_UNIT = 2048  # keeps a change times its steps near the size of the change


class Summands:
    """The lanes for one task, in an order that both ends work out from it."""

    def __init__(self, task: Task) -> None:
        assert task.statistics
        self.task, self.shared = task, task.statistics
        self.sizes = {name: task.weights[name].size for name in sorted(task.steering)}
        plays = task.last and task.kind != "calibrate"
        self.means = [name for n in self.sizes for name in PER_STEP[n] if task.turn.last]
        self.means += PER_EPISODE if plays else ()
        self.counts = COUNTS if plays else ()
        has_moments = task.last and task.kind in ("calibrate", "train")
        self.readings = (self.shared.observations.mean.size + 1) * has_moments  # and the return
        wide = 2 + 2 * len(self.means) + len(self.counts) + 3 * self.readings
        self.size = packed_size(sum(self.sizes.values()), wide)

    def of(self, report: Report) -> bytes:
        start, steps, metrics = self.task.weights, report.steps, _with_counts(report)
        changes = [report.weights[n].astype(np.float64) - start[n] for n in self.sizes]
        wide = [Fraction(1), Fraction(steps)]
        for name in self.means:
            weight = max(1, int(metrics["episodes"])) if name in PER_EPISODE else steps
            weight *= name in metrics or (name.startswith("tally/") and "return" in metrics)
            wide += [Fraction(weight), weight * Fraction(metrics.get(name, 0)) ** _power(name)]
        wide += [Fraction(metrics[name]) for name in self.counts]
        if self.readings and report.statistics:
            for mean, variance, is_far in _within_reach(self.shared, report.statistics):
                first = Fraction(mean)
                wide += [steps * first, steps * (Fraction(variance) + first**2), Fraction(is_far)]
        return pack(np.concatenate([[], *changes]) * (steps / STEPS_UNIT), wide)

    def report(self, total: bytes, sites: int) -> Report | None:
        """As if one client had taken all the steps. None if the masks did not come off."""
        narrow, wide = unpack(total, sum(self.sizes.values()), sites)
        lanes, metrics, weights = iter(wide), {}, {}
        if next(lanes) != sites:
            return None
        steps = int(next(lanes))
        for name, size in self.sizes.items():
            change, narrow = narrow[:size] * (STEPS_UNIT / steps), narrow[size:]
            weights[name] = self.task.weights[name] + change
        for name in self.means:
            if (pair := (next(lanes), next(lanes)))[0] and (pair[1] or "/" not in name):
                metrics[name] = float(pair[1] / pair[0]) ** (1 / _power(name))
        metrics |= {name: float(next(lanes)) for name in self.counts}
        for name in ("odd_clients", LEGAL_ACTIONS):
            if metrics.get(name) == 0:
                del metrics[name]
        statistics = self._pooled(list(lanes), steps, sites) if self.readings else None
        return self.task.answer(
            steps=steps, weights=weights, metrics=metrics, statistics=statistics
        )

    def _pooled(self, lanes: list[Fraction], steps: int, sites: int) -> Statistics:
        """Where most sites lie out of reach, the scale is what is wrong, and it widens."""
        means = [first / steps for first in lanes[::3]]
        squares = [
            second / steps - mean**2 for second, mean in zip(lanes[1::3], means, strict=True)
        ]
        mean, variance = np.array(means, float), np.array(squares, float).clip(0)
        widening = WIDEST**2 * (1 + self.shared.observations.count / steps)
        variance *= np.where(2 * np.array(lanes[2::3], float) > sites, widening, 1)
        return Statistics(
            Moments(steps, mean[:-1], variance[:-1]),
            Moments(steps, np.asarray(mean[-1]), np.asarray(variance[-1])),
        )


def _power(name: str) -> int:
    return POWERS.get(name, 1)


def _with_counts(report: Report) -> dict[str, float]:
    metrics = {"episodes": 0.0} | report.metrics
    return metrics | {
        "unfinished": float("return" not in metrics),
        "odd_clients": float(any(odd.kind != "glitch" for odd in report.oddities)),
        LEGAL_ACTIONS: float(LEGAL_ACTIONS in metrics),
    }


def _within_reach(shared: Statistics, own: Statistics) -> list[tuple[float, float, bool]]:
    """Each mean and variance, or the shared ones in place of any that would ruin the scale."""
    found: list[tuple[float, float, bool]] = []
    for theirs, ours in ((shared.observations, own.observations), (shared.returns, own.returns)):
        reach = ours.variance + (ours.mean - theirs.mean) ** 2
        far = theirs.has_scale & (reach > WIDEST**2 * theirs.variance)
        parts = np.where(far, theirs.mean, ours.mean), np.where(far, theirs.variance, ours.variance)
        found += zip(*(np.ravel(part).tolist() for part in (*parts, far)), strict=True)
    return found
