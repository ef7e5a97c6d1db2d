"""Whether a difference in return is more than luck, and what else may flatter it.

Each array has a row for each client, and a column for each episode. The clients are taken as
given: an interval is about these clients, on episodes that they have yet to play.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
import scipy  # which loads scipy.special only when it is first used

from fedrac.config import Config
from fedrac.config.schema import MAX_EPISODES
from fedrac.store.evaluation import Doubt
from fedrac.store.references import Played

ALPHA = 0.05
POWER = 0.8
ROUNDING = 1e-9
FEWEST_ALIKE = 6  # fewer equal differences may be luck: six fair coins agree 3% of the time

Verdict = Literal["wins", "loses", "ties", "cannot tell"]


class Difference(NamedTuple):
    """A mean difference, whose 95% interval is ± `margin`. Too few episodes make that infinite."""

    mean: float
    margin: float

    @property
    def verdict(self) -> Verdict:
        if abs(self.mean) > self.margin:
            return "wins" if self.mean > 0 else "loses"
        return "cannot tell" if self.margin else "ties"

    @property
    def interval(self) -> list[float] | None:
        """Return the interval's two ends, or None if it has none."""
        mean, margin = self
        return [float(mean - margin), float(mean + margin)] if math.isfinite(margin) else None

    def more_episodes(self, played: int) -> int | None:
        """Return how many more episodes would show a gap of this size, four times in five.

        It is None if the verdict is in, or if there is no telling.
        """
        if self.verdict != "cannot tell" or not (self.mean and math.isfinite(self.margin)):
            return None
        widening = 1 + scipy.special.ndtri(POWER) / scipy.special.ndtri(1 - ALPHA / 2)
        needed = played * (widening * self.margin / self.mean) ** 2
        return math.ceil(min(needed, MAX_EPISODES + played)) - played


def differences(
    config: Config, policy: np.ndarray, reference: np.ndarray, is_paired: bool
) -> tuple[Difference, list[Difference]]:
    """Return policy − reference, as `paired` or as `unpaired` does."""
    if is_paired:
        return paired(policy, reference, config.evaluation.same_episodes)
    return unpaired(policy, reference)


def paired(
    policy: np.ndarray, reference: np.ndarray, same_episodes: bool
) -> tuple[Difference, list[Difference]]:
    """Return policy − reference by Student's t: for the clients' mean, and for each client."""
    gaps = policy - reference
    rounding = ROUNDING * abs(policy).max(1)
    means = np.where(abs(gaps.mean(1)) > rounding, gaps.mean(1), 0)
    episodes = gaps.shape[1]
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
    margin = _margin_of_sum(errors, episodes) / len(errors) if errors.any() else margin_if_alike
    return Difference(float(means.mean()), margin), list(map(Difference, means, margins))


def unpaired(policy: np.ndarray, reference: np.ndarray) -> tuple[Difference, list[Difference]]:
    """Return policy − reference by Welch's t, for episodes that share no luck."""
    clients, episodes = policy.shape
    if episodes < 2:
        return paired(policy, reference, same_episodes=False)  # only the clients' spread can tell
    rounding = ROUNDING * abs(policy).max(1)
    errors = np.stack([_standard_errors(each, rounding) for each in (policy, reference)], 1)
    if not errors.any():
        return paired(policy, reference, same_episodes=False)  # there is no luck to allow for
    means = policy.mean(1) - reference.mean(1)
    if_alike = 0.0 if episodes >= FEWEST_ALIKE else np.inf
    margins = [_margin_of_sum(two, episodes) if two.any() else if_alike for two in errors]
    margin = _margin_of_sum(errors.ravel(), episodes) / clients
    return Difference(float(means.mean()), margin), list(map(Difference, means, margins))


def clients_differ(returns: np.ndarray, same_episodes: bool) -> bool | None:
    """Return whether an analysis of variance tells the clients apart, or None if it cannot."""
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
    return bool(not within or scipy.special.fdtrc(clients - 1, freedom, between / within) < ALPHA)


def _standard_errors(rows: np.ndarray, rounding: np.ndarray | float) -> np.ndarray:
    errors = rows.std(1, ddof=1) / np.sqrt(rows.shape[1])
    return np.where(errors > rounding, errors, 0)


def _margin_over_clients(gaps: np.ndarray) -> float:
    """Return the margin from one episode each. It counts the clients' differences as luck."""
    if len(gaps) < 2:
        return np.inf
    if error := _standard_errors(gaps[None], ROUNDING * abs(gaps).max())[0]:
        return _t(len(gaps) - 1) * float(error)
    return 0.0 if len(gaps) >= FEWEST_ALIKE else np.inf


def _margin_of_sum(errors: np.ndarray, episodes: int) -> float:
    """Return the margin of a sum of independent means, after Welch and Satterthwaite."""
    shares = errors**2 / (errors**2).sum()
    freedom = (episodes - 1) / (shares**2).sum()
    return float(_t(freedom) * np.linalg.norm(errors))


def _t(freedom: float) -> float:
    return float(scipy.special.stdtrit(freedom, 1 - ALPHA / 2))


class Pair(NamedTuple):
    """One client's episodes, as the policy and as a reference played them."""

    policy: Played
    reference: Played


def doubts_about(config: Config, reference: str, pairs: Sequence[Pair]) -> list[Doubt]:
    """Return what may flatter the policy's return, less what `population.allow` overrules.

    Only a controller shows how episodes ought to end. A policy that ends them sooner than a random
    one has usually found the goal.
    """
    doubts: list[Doubt] = []
    if reference == "controller" and _ends_earlier(pairs):
        doubts.append("early-endings")
    if any("cut" in played.endings for pair in pairs for played in pair):
        doubts.append("cut-episodes")
    return [doubt for doubt in doubts if doubt not in config.population.allow]


def early_shares(pairs: Sequence[Pair]) -> list[float]:
    """Return the share of the policy's episodes that ended early, and that of the reference's."""
    ours = [_early_share(pair.policy, _full_length(pair.reference)) for pair in pairs]
    theirs = [_early_share(pair.reference, _full_length(pair.reference)) for pair in pairs]
    return [fmean(ours), fmean(theirs)]


def mean_lengths(pairs: Sequence[Pair]) -> list[float]:
    """Return the mean length of the policy's episodes, and that of the reference's."""
    ours = [fmean(pair.policy.lengths or [0]) for pair in pairs]
    theirs = [fmean(pair.reference.lengths or [0]) for pair in pairs]
    return [fmean(ours), fmean(theirs)]


def _ends_earlier(pairs: Sequence[Pair]) -> bool:
    """Return whether the policy ends early more often, or sooner with less for each step."""
    ours, theirs = early_shares(pairs)
    if ours > theirs + ROUNDING:
        return True
    our_length, their_length = mean_lengths(pairs)
    if not 0 < our_length < their_length:
        return False
    our_reward = fmean(fmean(pair.policy.returns) for pair in pairs) / our_length
    their_reward = fmean(fmean(pair.reference.returns) for pair in pairs) / their_length
    return their_reward - our_reward > ROUNDING * abs(their_reward)


def _full_length(reference: Played) -> int | None:
    """Return the length of an episode that runs its course, if the reference's episodes show it.

    The flags alone do not tell: some environments terminate at their time limit, and some
    truncate at a fault.
    """
    episodes = zip(reference.lengths, reference.endings, strict=True)
    if timed_out := [length for length, ending in episodes if ending != "terminated"]:
        return max(timed_out)
    return reference.lengths[0] if len(set(reference.lengths)) == 1 else None


def _early_share(played: Played, full_length: int | None) -> float:
    if not played.endings:
        return 0.0
    if full_length is None:
        return fmean(ending == "terminated" for ending in played.endings)
    return fmean(length < full_length for length in played.lengths)
