"""What may flatter a policy's return beside a reference's: episodes that end early or are cut."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from fedrac.config import Config
from fedrac.federation.server.references import Played
from fedrac.runs.comparisons import ROUNDING
from fedrac.store.evaluation import Doubt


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
    """Whether the policy ends early more often, or else sooner while it earns less at each step."""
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
