"""Keep a client's own moments of the readings that it has in other units than the fleet.

`State.own_units` holds them. A reading that is in the fleet's units has NaN there.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from fedrac.core.moments import WIDEST, Moments, Statistics
from fedrac.federation.state import State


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
