"""Have the controllers demonstrate, and find how much exploration their plants can bear."""

from collections.abc import Callable, Sequence

import numpy as np

from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.moments import Moments
from fedrac.core.spaces import Spaces
from fedrac.core.spaces.actions import BoxActions
from fedrac.federation.outcomes import Failure, Report
from fedrac.federation.server.dispatch import Dispatcher, plan_to_act
from fedrac.federation.state import State
from fedrac.federation.tasks import Demonstrate, Player

# The noise's deviation, in halves of the action's range, or the chance of a random choice.
LEVELS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
FIRST_LEVEL = 0.02
TOLERANCE = 0.1  # of the controller's earnings, for exploration or for an imitation to cost
AT_A_TIME = 6  # clients try a level of exploration, or take part in an exchange
EARNINGS = ("return", "mean_reward")  # an episode that is cut short can flatter either of them

Earnings = dict[int, dict[str, float]]  # each client's metrics of a rollout


class Demonstrator:
    """Asks for rollouts, never twice in a row for the same, and counts their steps."""

    def __init__(self, send: Dispatcher, state: State) -> None:
        self.send = send
        self.state = state
        self.steps = 0
        self.failures: list[Failure] = []
        self._latest: dict[int, tuple[tuple[float, ...], Report]] = {}

    def __call__(
        self, clients: Sequence[int], exploration: np.ndarray, player: Player = "controller"
    ) -> list[Report]:
        """Return reports on rollouts by the controller, or by the "policy" that imitates it."""
        asked = tuple(exploration.tolist())
        known = {c: report for c, (had, report) in self._latest.items() if had == asked}
        new = [client for client in clients if client not in known]
        tasks = plan_to_act(Demonstrate, self.state, new, player=player, exploration=asked)
        reports, self.failures = self.send(tasks) if tasks else ([], [])
        self.steps += sum(report.steps for report in reports)
        self._latest |= {report.client: (asked, report) for report in reports}
        known |= {report.client: report for report in reports}
        return [known[client] for client in sorted(clients) if client in known]

    def calmly(self, clients: Sequence[int]) -> list[Report]:
        """Return reports from the first few clients that can demonstrate without exploration."""
        actions = self.state.spaces.actions
        for first in range(0, len(clients), AT_A_TIME):
            none = np.zeros(len(actions.choices) or actions.outputs)
            if reports := self(clients[first : first + AT_A_TIME], none):
                return reports
        problem = BadInput if self.send.config.population.env else RunFailed  # or sites are away
        raise problem(f"The controller fails on every client tried: {self.failures[0].cause}")


def chosen_level(
    calm: Earnings, try_level: Callable[[float], Earnings], most: float
) -> tuple[float, Earnings]:
    """Return the highest level of exploration that costs little, and what the first one earned.

    The level goes up only while all is well. It goes down only for a cost that is more than luck,
    as a real machine's episodes never repeat.

    Args:
        calm: What rollouts without exploration earned.
        try_level: Returns what rollouts at a level earn.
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


def earnings_in(reports: Sequence[Report]) -> Earnings:
    return {report.client: report.metrics for report in reports}


def earns_less(tried: Earnings, usual: Earnings, beyond_luck: bool = False) -> bool:
    """Return whether `tried` earns less than `usual` by over the tolerance, or lacks a client."""
    if not usual.keys() <= tried.keys():
        return True
    for name in EARNINGS:
        both = [client for client in usual if name in usual[client] and name in tried[client]]
        before = np.array([usual[client][name] for client in both])
        losses = before - [tried[client][name] for client in both]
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
