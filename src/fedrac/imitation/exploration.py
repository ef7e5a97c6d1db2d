"""Choose how much noise the machines explore with, without harming them to find out.

Noise is in halves of an action's range. For choices, it is the chance of a random one.
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from fedrac.config import Config
from fedrac.core.errors import RunFailed
from fedrac.core.spaces import Spaces
from fedrac.federation.outcomes import Report

MOST_NOISE = 0.2
SHARE_OF_THE_SCALE = 0.5  # of what the controller does: the most, unless a correction bounds it
SHARE_OF_THE_BOUND = 0.5
LOGGED_SHARE = 0.2  # of that scale, after logs, where nothing is tried and nothing bounds it
LOGGED_CHANCE = 0.02
FIRST_SHARE = 1 / 4  # of what suits the controller
FIRST_CHANCE = MOST_NOISE / 32
RETREAT = 8  # where even the first level fails, each next one is so many times lower
MOST_RETREATS = 4
TOLERANCE = 0.1  # of the controller's return, for noise or an imitation to cost
LUCK = 2  # standard errors


class Exploration(NamedTuple):
    """The noise for each part of an action, and the lowest level that failed its trial, if any."""

    noise: np.ndarray
    too_much: np.ndarray | None = None


def searched(
    config: Config, spaces: Spaces, scales: np.ndarray, passes: Callable[[np.ndarray], bool]
) -> Exploration:
    """Return the highest noise that passed its trial. It doubles until one fails.

    Args:
        config: The run's settings.
        spaces: The clients'.
        scales: The size of what the controllers do with each part of an action.
        passes: Tries a level.
    """
    most = _most(config, spaces)
    if spaces.actions.choices:
        noise = np.full_like(most, FIRST_CHANCE)
    else:
        suited = np.minimum(SHARE_OF_THE_SCALE * scales, most)
        noise = FIRST_SHARE * suited
        most = most if spaces.correction else suited
    noise, too_much = _first_that_passes(noise, passes)
    while (noise < most).any():
        higher = np.minimum(2 * noise, most)
        if too_much is not None and (higher >= too_much).any():
            break
        if not passes(higher):
            return Exploration(noise, higher)
        noise = higher
    return Exploration(noise, too_much)


def _first_that_passes(noise: np.ndarray, passes: Callable[[np.ndarray], bool]) -> Exploration:
    failed = None
    for _ in range(1 + MOST_RETREATS):
        if passes(noise):
            return Exploration(noise, failed)
        failed, noise = noise, noise / RETREAT
    raise RunFailed(
        f"Even with a noise of {RETREAT * noise.max():.2g}, episodes go worse than the "
        "controller's own, or fail. If that is luck, raise ppo.steps to show more of its "
        "episodes, or set safety.start_noise."
    )


def after_logs(config: Config, spaces: Spaces, scales: np.ndarray, error: float = 0) -> np.ndarray:
    """Return the noise for a start from logs. It is no less than the imitation's own mistakes.

    Args:
        config: The run's settings.
        spaces: The clients'.
        scales: The size of what the controllers did with each part of an action.
        error: The share of its variance that the imitation leaves unexplained.
    """
    if spaces.actions.choices:
        return np.full(len(scales), LOGGED_CHANCE)
    share = SHARE_OF_THE_SCALE if spaces.correction else LOGGED_SHARE
    share = max(share, math.sqrt(min(error, 1)))
    return np.minimum(share * scales, _most(config, spaces))


def _most(config: Config, spaces: Spaces) -> np.ndarray:
    actions: Any = spaces.actions
    if actions.choices:
        return np.full(len(actions.choices), MOST_NOISE)
    initial_std = (config.sac if config.uses_sac else config.ppo).initial_std
    if spaces.correction:
        return np.full(actions.outputs, spaces.correction * min(SHARE_OF_THE_BOUND, initial_std))
    return np.where(actions.bounded, min(MOST_NOISE, initial_std), np.inf)


def went_well(reports: Sequence[Report], clients: int) -> bool:
    """Return whether no episode of a trial went badly, and it cost little on the whole.

    Args:
        reports: One for each client, or one that has their means.
        clients: How many took part.
    """
    loss = mean_of(reports, "usual_return") - mean_of(reports, "tried_return")
    by_luck = LUCK * math.sqrt(mean_of(reports, "luck") / clients)
    is_cheap = loss - by_luck <= TOLERANCE * mean_of(reports, "usual_size")
    return is_cheap and not mean_of(reports, "went_worse")


def mean_of(reports: Sequence[Report], metric: str) -> float:
    return fmean(report.metrics[metric] for report in reports)
