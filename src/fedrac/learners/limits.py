"""Learn to keep `safety.limits`, by the PID-Lagrangian method of Stooke and others (2020).

Each limit has a cost critic, which is shared like the other networks. Each client has its own
multiplier for it, in its own state. The actor maximises the return less the priced
costs, so that a limit binds on every client, and not only on their average.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays, prefixed, under
from fedrac.rollouts.trajectory import Episode

COST_CRITIC = "cost-"  # and the limit's place
MULTIPLIER = "multiplier"  # the metric: a client's largest

MARGIN = 0.1  # training aims this share below a limit
# A multiplier of 1 prices an episode's usual cost at about one deviation of the return.
FIRST_MULTIPLIER = 1.0
MOST_MULTIPLIER = 50.0
INTEGRAL_GAIN = 0.5
PROPORTIONAL_GAIN = 1.0
DERIVATIVE_GAIN = 0.5
SMOOTHING = 0.5
MOST_EXCESS = 4.0


def cost_critics(config: Config) -> list[str]:
    """Return the name of each limit's network."""
    return [f"{COST_CRITIC}{place}" for place in range(len(config.safety.limits))]


def needs_controllers_episodes(config: Config, client_state: Mapping[str, np.ndarray]) -> bool:
    """Return whether a client has yet to measure the tallies that its controller sets."""
    return config.safety.follows_controller and not has_multipliers(config, client_state)


def has_multipliers(config: Config, client_state: Mapping[str, np.ndarray]) -> bool:
    """Return whether a client has trained under these very limits."""
    return bool(under(_place_in_state(config), dict(client_state)))


def _place_in_state(config: Config) -> str:
    """Return a name that differs for other limits, so that an edited run begins its own anew."""
    limits = json.dumps(config.safety.limits, sort_keys=True)
    return f"limits-{zlib.crc32(limits.encode()):08x}"


class Multipliers(NamedTuple):
    """One client's prices of its costs. Each array has an entry for each limit."""

    limits: np.ndarray  # NaN if the controller finished no episode
    sizes: np.ndarray  # of a tally where it is not 0. It is 0 until one has been seen
    integrals: np.ndarray
    excesses: np.ndarray  # smoothed
    values: np.ndarray

    @classmethod
    def of(
        cls, config: Config, state: Mapping[str, np.ndarray], controllers: Sequence[Episode]
    ) -> Self:
        """Return those in a client's `state`, or new ones from its controller's episodes."""
        if stored := under(_place_in_state(config), dict(state)):
            return cls(**stored)
        safety = config.safety
        tallies = _tallies(config, controllers)
        usual = [fmean(column) if controllers else np.nan for column in tallies.T]
        given = [safety.limits[name] for name in safety.limited]
        pairs = zip(given, usual, strict=True)
        limits = np.array([own if limit == "controller" else limit for limit, own in pairs], float)
        first = np.full(len(limits), FIRST_MULTIPLIER)
        return cls(limits, _sizes_in(tallies), first, np.zeros(len(limits)), first)

    def after(self, config: Config, episodes: Sequence[Episode]) -> Self:
        """Return the multipliers once these `episodes` have been played.

        An excess is counted in what chance alone would give. So one accident weighs as much as a
        steady small excess of something that every episode has.
        """
        if not episodes:
            return self
        tallies = _tallies(config, episodes)
        sizes = np.where(self.sizes > 0, self.sizes, _sizes_in(tallies))
        units = np.where(sizes > 0, sizes, np.inf)
        aims = self.limits - MARGIN * abs(self.limits)
        by_chance = np.sqrt(np.maximum(1, len(episodes) * abs(aims) / units))
        excesses = np.nan_to_num((tallies - aims).sum(0) / units / by_chance)
        excesses = excesses.clip(-MOST_EXCESS, MOST_EXCESS)
        smoothed = SMOOTHING * self.excesses + (1 - SMOOTHING) * excesses
        integrals = (self.integrals + INTEGRAL_GAIN * excesses).clip(0, MOST_MULTIPLIER)
        rises = np.maximum(smoothed - self.excesses, 0)
        values = integrals + PROPORTIONAL_GAIN * smoothed + DERIVATIVE_GAIN * rises
        return type(self)(self.limits, sizes, integrals, smoothed, values.clip(0, MOST_MULTIPLIER))

    def as_rewards(self, costs: np.ndarray) -> np.ndarray:
        """Return `costs` as negative rewards, of which an episode that has any has about 1.

        Until a tally has been seen, it is taken to count events, or to be as large as its limit.
        """
        return -costs / np.where(self.sizes > 0, self.sizes, np.fmax(1, abs(self.limits)))

    def to_arrays(self, config: Config) -> Arrays:
        return prefixed(_place_in_state(config), self._asdict()) if config.safety.limits else {}


def spread(costs: np.ndarray, ends: Sequence[int] | np.ndarray = ()) -> np.ndarray:
    """Share each known cost evenly with the steps before it whose own are NaN.

    That is all that can be said of a tally that only an episode's last step gives.

    Args:
        costs: [steps, limits].
        ends: The steps at which episodes end. Costs that are not known by then stay NaN.
    """
    columns = []
    for column in costs.T:
        stops = np.union1d(np.flatnonzero(~np.isnan(column)), [*ends, len(column) - 1])
        lengths = np.diff(stops, prepend=-1)
        columns.append(np.repeat(column[stops] / lengths, lengths))
    return np.transpose(columns)


def _tallies(config: Config, episodes: Sequence[Episode]) -> np.ndarray:
    names = config.safety.limited
    rows = [[episode.tally[name] for name in names] for episode in episodes]
    return np.array(rows, float).reshape(len(episodes), len(names))


def _sizes_in(tallies: np.ndarray) -> np.ndarray:
    return abs(tallies).sum(0) / np.maximum(1, (tallies != 0).sum(0))
