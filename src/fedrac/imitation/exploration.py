"""Find how much exploration the plant can bear, by trying it out under its own controller."""

from collections.abc import Callable, Sequence

import numpy as np

from fedrac.core.moments import Moments
from fedrac.core.spaces import Spaces
from fedrac.core.spaces.actions import BoxActions
from fedrac.federation.outcomes import Report

# The noise's deviation, in halves of the action's range, or the chance of a random choice.
LEVELS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
FIRST_LEVEL = 0.02
TOLERANCE = 0.1  # of the controller's earnings, for exploration or for an imitation to cost
EARNINGS = ("return", "mean_reward")  # an episode that is cut short can flatter either of them


def chosen_level(
    calm: Sequence[Report], try_level: Callable[[float], Sequence[Report]], most: float
) -> tuple[float, Sequence[Report]]:
    """Return the highest level of exploration that costs little, and the first one's reports.

    The level goes up only while all is well. It goes down only for a cost that is more than luck,
    as a real machine's episodes never repeat.

    Args:
        calm: Reports on rollouts without exploration.
        try_level: Returns reports on rollouts at a level.
        most: The highest level allowed.
    """
    levels = [level for level in LEVELS if level < most]
    if most <= LEVELS[-1]:
        levels.append(most)
    place = max(0, sum(level <= FIRST_LEVEL for level in levels) - 1)
    first = tried = try_level(levels[place])
    if not earns_less(tried, calm):
        while place + 1 < len(levels) and not earns_less(try_level(levels[place + 1]), calm):
            place += 1
        return levels[place], first
    while place and earns_less(tried, calm, beyond_luck=True):
        place -= 1
        tried = try_level(levels[place])
    return levels[place], first


def earns_less(tried: Sequence[Report], usual: Sequence[Report], beyond_luck: bool = False) -> bool:
    """Return whether `tried` earns less than `usual` by over the tolerance, or lacks a client."""
    theirs = {report.client: report.metrics for report in tried}
    if any(report.client not in theirs for report in usual):
        return True
    for name in EARNINGS:
        both = [r for r in usual if name in r.metrics and name in theirs[r.client]]
        before = np.array([report.metrics[name] for report in both])
        losses = before - [theirs[report.client][name] for report in both]
        luck = losses.std(ddof=1) / len(both) ** 0.5 if beyond_luck and len(both) > 1 else 0
        if both and losses.mean() - luck > TOLERANCE * abs(before).mean():
            return True
    return False


def units_of(spaces: Spaces, actions: Moments) -> np.ndarray:
    """Return the size of level 1 for each part. One without bounds takes that of `actions`."""
    if not isinstance(spaces.actions, BoxActions):
        return np.ones(len(spaces.actions.choices))
    sizes = np.sqrt(actions.mean**2 + actions.variance)
    return np.where(spaces.actions.bounded | (sizes == 0), 1.0, sizes)
