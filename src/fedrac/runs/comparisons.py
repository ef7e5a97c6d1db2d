"""Whether a difference in return is more than the luck of the episodes.

Each array has a row for each client, and a column for each episode. The clients are taken as
given: an interval is about these clients, on episodes that they have yet to play.
"""

from typing import Literal, NamedTuple

import numpy as np
from scipy.special import fdtrc, stdtrit

ALPHA = 0.05
ROUNDING = 1e-9
FEWEST_ALIKE = 6  # fewer equal differences may be luck: six fair coins agree 3% of the time

Verdict = Literal["wins", "loses", "ties", "cannot tell"]


class Difference(NamedTuple):
    """Its 95% interval is mean ± margin, which is infinite if the episodes are too few."""

    mean: float
    margin: float

    @property
    def verdict(self) -> Verdict:
        if abs(self.mean) > self.margin:
            return "wins" if self.mean > 0 else "loses"
        return "cannot tell" if self.margin else "ties"


def paired(
    policy: np.ndarray, reference: np.ndarray, same_episodes: bool
) -> tuple[Difference, list[Difference]]:
    """policy − reference by Student's t: for the clients' mean, and for each client."""
    gaps, rounding = policy - reference, ROUNDING * abs(policy).max(1)
    means, episodes = np.where(abs(gaps.mean(1)) > rounding, gaps.mean(1), 0), gaps.shape[1]
    if episodes < 2:
        margin = np.inf if same_episodes else _margin_over_clients(means)
        return Difference(float(means.mean()), margin), [Difference(m, np.inf) for m in means]
    errors = _standard_errors(gaps, rounding)
    # Where no client's difference ever varies, all of them are evidence that none can.
    alike = episodes if same_episodes or errors.any() else gaps.size
    margin_if_alike = 0.0 if alike >= FEWEST_ALIKE else np.inf
    margins = np.where(errors > 0, _t(episodes - 1) * errors, margin_if_alike)
    if same_episodes:  # the clients share their luck, so an episode counts once
        errors = _standard_errors(gaps.mean(0, keepdims=True), rounding.max())
    margin = _margin_of_mean(errors, episodes) if errors.any() else margin_if_alike
    return Difference(float(means.mean()), margin), list(map(Difference, means, margins))


def clients_differ(returns: np.ndarray, same_episodes: bool) -> bool | None:
    """An analysis of variance. None if there are too few clients or episodes for one."""
    clients, episodes = returns.shape
    if clients < 2 or episodes < 2:
        return None
    if same_episodes:
        returns = returns - returns.mean(0)
    freedom = (clients - same_episodes) * (episodes - 1)
    between = episodes * returns.mean(1).var(ddof=1)
    within = returns.size * returns.var(1).mean() / freedom
    if max(between, within) <= (ROUNDING * abs(returns).max()) ** 2:
        return False
    return bool(not within or fdtrc(clients - 1, freedom, between / within) < ALPHA)


def _standard_errors(rows: np.ndarray, rounding: np.ndarray | float) -> np.ndarray:
    errors = rows.std(1, ddof=1) / np.sqrt(rows.shape[1])
    return np.where(errors > rounding, errors, 0)


def _margin_over_clients(gaps: np.ndarray) -> float:
    """From one episode each. It takes all that sets the clients apart for luck, so it is wide."""
    if len(gaps) < 2:
        return np.inf
    if error := _standard_errors(gaps[None], ROUNDING * abs(gaps).max())[0]:
        return _t(len(gaps) - 1) * float(error)
    return 0.0 if len(gaps) >= FEWEST_ALIKE else np.inf


def _margin_of_mean(errors: np.ndarray, episodes: int) -> float:
    """For a mean of independent means, with Welch and Satterthwaite's degrees of freedom."""
    shares = errors**2 / (errors**2).sum()
    freedom = (episodes - 1) / (shares**2).sum()
    return float(_t(freedom) * np.linalg.norm(errors) / len(errors))


def _t(freedom: float) -> float:
    return float(stdtrit(freedom, 1 - ALPHA / 2))
