"""Pool the clients' moments so that no client can ruin a scale that the others depend on.

Each reading, and the return, is judged by itself. A rollout's reach is its root mean square
distance from the pooled mean. Its moments are set aside where it reaches WIDEST times as far as
both the pooled deviation and the narrowest recent rollout in which that reading varied.
So a scale can leap, but only if every client that sees the reading vary agrees.

A client may have some readings in other units than the fleet. `State.own_units` holds its own
moments of those, and NaN for the rest.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedrac.config import Config
from fedrac.config.federation import Federation
from fedrac.core.moments import WIDEST, Moments, Statistics, varies
from fedrac.federation.server.optimizers import aggregator_of
from fedrac.federation.state import State
from fedrac.population.clients import count_trained

LEAST_CLIENTS_TO_WIDEN = 3  # different clients that it takes to widen a scale


class Bounded(NamedTuple):
    """A rollout's moments, fit to be pooled, and where its own were set aside."""

    statistics: Statistics
    readings: np.ndarray  # a mask
    returns: bool

    @property
    def set_aside(self) -> bool:
        return self.returns or bool(self.readings.any())


def bounded(
    pooled: Statistics, new: Sequence[Statistics], recent_moments: Sequence[Statistics] = ()
) -> list[Bounded]:
    """Return each of `new`, bounded by `pooled` or, where that has no scale, by their median."""
    observations, returns = (
        _bounded(part(pooled), list(map(part, new)), list(map(part, recent_moments)))
        for part in map(operator.attrgetter, ("observations", "returns"))
    )
    return [
        Bounded(Statistics(seen, earned), readings, bool(too_wide))
        for (seen, readings), (earned, too_wide) in zip(observations, returns, strict=True)
    ]


def judged(config: Config, state: State, new: Mapping[int, Statistics]) -> list[Bounded]:
    """Bound each client's `new` moments by the others', and by earlier ones if they are few."""
    needed = min(LEAST_CLIENTS_TO_WIDEN, count_trained(config.population))
    heard = list(new.items())
    if len(new) < max(needed, 2):
        heard += list(state.recent_moments.items())[-LEAST_CLIENTS_TO_WIDEN:]
    enough = len(heard) >= 2 and len(dict(heard)) >= needed
    return bounded(state.statistics, list(new.values()), [each for _, each in heard if enough])


def merged(federation: Federation, pooled: Statistics, new: Sequence[Statistics]) -> Statistics:
    """Return `pooled` with `new`, which go through the run's aggregator as the weights do."""
    if federation.aggregator == "mean":
        return functools.reduce(operator.add, new, pooled)
    observations = aggregated(federation, [each.observations for each in new])
    return pooled + Statistics(observations, aggregated(federation, [each.returns for each in new]))


def aggregated(federation: Federation, new: Sequence[Moments]) -> Moments:
    """Return the moments that the run's aggregator makes of `new`."""
    combine = aggregator_of(federation)
    counts = [moments.count for moments in new]
    mean = np.asarray(combine([moments.mean for moments in new], counts))
    squares = [moments.variance + (moments.mean - mean) ** 2 for moments in new]
    return Moments(sum(counts), mean, np.asarray(combine(squares, counts)))


def _bounded(
    pooled: Moments, new: Sequence[Moments], recent_moments: Sequence[Moments]
) -> list[tuple[Moments, np.ndarray]]:
    """Return each of `new` bounded, and where it was too wide. Reaches are squared throughout."""
    centre = pooled.mean if pooled.count else _median_mean(new)
    squares = _varying(new, centre)
    verdicts = []
    typical = _lower_median(squares)
    for moments, square in zip(new, squares, strict=True):
        allowed = np.fmax(pooled.variance, _narrowest(pooled, recent_moments, moments))
        allowed = np.where(pooled.has_scale, allowed, typical)
        far = square > WIDEST**2 * allowed
        mean = np.where(far, centre, moments.mean)
        variance = np.where(far, allowed, moments.variance)
        verdicts.append((Moments(moments.count, mean, variance), far))
    return verdicts


def _narrowest(pooled: Moments, recent_moments: Sequence[Moments], judged: Moments) -> np.ndarray:
    """Return the smallest squared reach among the rollouts that count.

    A rollout that rests at a reading's usual value has no say in how far it goes when it does move.
    """
    if not recent_moments:
        return pooled.variance
    squares = _varying(recent_moments, pooled.mean)
    at_rest = ~np.array([m.has_scale for m in recent_moments]) & (4 * squares < pooled.variance)
    return np.fmin.reduce(np.where(at_rest & judged.has_scale, np.nan, squares))


def _varying(moments: Sequence[Moments], centre: np.ndarray) -> np.ndarray:
    """Return each rollout's squared reach, or NaN where it has none."""
    squares = np.array([m.variance + (m.mean - centre) ** 2 for m in moments])
    return np.where(varies(squares, centre), squares, np.nan)


def _median_mean(moments: Sequence[Moments]) -> np.ndarray:
    """Return each reading's median mean. Of two in the middle, take the narrower rollout's."""
    means = np.array([m.mean for m in moments])
    variances = np.array([m.variance for m in moments])
    middle = means.argsort(0)[[(len(moments) - 1) // 2, len(moments) // 2]]
    first, second = np.take_along_axis(variances, middle, 0)
    return np.where(first <= second, *np.take_along_axis(means, middle, 0))


def _lower_median(rows: np.ndarray) -> np.ndarray:
    """Return each column's median, without its NaNs. Of two in the middle, take the lower."""
    middle = np.maximum(np.isfinite(rows).sum(0, keepdims=True) - 1, 0) // 2
    return np.take_along_axis(np.sort(rows, axis=0), middle, axis=0)[0]


def with_own_readings(own: Moments | None, seen: Moments, readings: Sequence[int]) -> Moments:
    """Return a client's `own` moments, with those of `readings` taken from a rollout."""
    mean = np.full_like(seen.mean, np.nan) if own is None else own.mean.copy()
    variance = np.full_like(seen.mean, np.nan) if own is None else own.variance.copy()
    mean[readings] = seen.mean[readings]
    variance[readings] = seen.variance[readings]
    return Moments(seen.count, mean, variance)


def updated_own_units(state: State, new: Mapping[int, Statistics]) -> dict[int, Moments]:
    """Take a round's moments into the clients' own. A reading that fits the fleet's leaves them."""
    own_units = dict(state.own_units)
    shared = state.statistics.observations
    for client in own_units.keys() & new.keys():
        seen = new[client].observations
        own = own_units.pop(client) + seen
        fits = _is_near(seen, shared) & _is_near(shared, seen)
        mean = np.where(fits, np.nan, own.mean)
        if not np.isnan(mean).all():
            own_units[client] = Moments(own.count, mean, np.where(fits, np.nan, own.variance))
    return own_units


def in_shared_units(state: State, client: int, new: Statistics) -> Statistics:
    """Return a rollout's moments, with the shared ones for the readings in the client's units."""
    if client not in state.own_units:
        return new
    is_shared = np.isnan(state.own_units[client].mean)
    seen = new.observations
    shared = state.statistics.observations
    mean = np.where(is_shared, seen.mean, shared.mean)
    variance = np.where(is_shared, seen.variance, shared.variance)
    return Statistics(Moments(seen.count, mean, variance), new.returns)


def _is_near(moments: Moments, rule: Moments) -> np.ndarray:
    return moments.variance + (moments.mean - rule.mean) ** 2 <= WIDEST**2 * rule.variance
