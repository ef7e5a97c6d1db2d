"""Choose each client's policy on one set of episodes, and measure it on another.

Of two noisy scores the higher flatters its policy, so no episode serves both purposes.
"""

import math
from collections.abc import Collection, Sequence
from statistics import fmean

import numpy as np

from fedrac.config import Config
from fedrac.evaluation.comparisons import Difference, Pair, doubts_about, paired
from fedrac.evaluation.references import plays_in
from fedrac.federation.server.dispatch import Dispatcher, plan_to_act
from fedrac.federation.state import State
from fedrac.federation.tasks import Score
from fedrac.population.clients import client_name
from fedrac.store.personal import Choice, Summary
from fedrac.store.references import Played, Plays


def choose(
    send: Dispatcher, shared: State, tuned: State, clients: Sequence[int], held_out: Collection[int]
) -> list[Choice]:
    """Choose for each of `clients`. It takes its own policy only if that never fails, and wins."""
    old, new = (_play(send, state, clients, fresh=True) for state in (shared, tuned))
    winners = [client for client in new if _wins(send.config, new[client], old.get(client))]
    before = _play(send, shared, clients)
    won = _play(send, tuned, winners)
    choices = []
    for client in clients:
        params = send.clients[client]
        after = won if client in won else before
        choice = Choice(
            id=client,
            name=client_name(send.config.population, client, params),
            params=params,
            held_out=client in held_out,
            policy="own" if client in won else "shared",
        )
        if client in before and client in after:
            earlier = before[client].returns
            later = after[client].returns
            choice.episodes = {"before": list(earlier), "after": list(later)}
            choice.before = fmean(earlier)
            choice.after = fmean(later)
            choice.interval = _interval(_gain(later, earlier))
        choices.append(choice)
    return choices


def summary_of(choices: Sequence[Choice], same_episodes: bool) -> Summary | None:
    """Return the figures over all measured clients, or None if there are none."""
    if not (measured := [choice.episodes for choice in choices if choice.episodes]):
        return None
    before = np.array([episodes["before"] for episodes in measured])
    after = np.array([episodes["after"] for episodes in measured])
    return Summary(
        before=before.mean(),
        after=after.mean(),
        worst_before=before.mean(1).min(),
        worst_after=after.mean(1).min(),
        interval=_interval(paired(after, before, same_episodes)[0]),
        own=sum(choice.policy == "own" for choice in choices),
    )


def _play(send: Dispatcher, state: State, clients: Sequence[int], fresh: bool = False) -> Plays:
    tasks = plan_to_act(Score, state, clients, fresh=fresh)
    return plays_in(send(tasks)[0]) if tasks else {}


def _wins(config: Config, own: Played, shared: Played | None) -> bool:
    """Return whether a client's own policy wins beyond luck. `shared` is None if that one failed.

    Where a controller shows that episodes are meant to last, ending them early is no gain.
    """
    if shared is None:
        return True
    if config.population.controller:
        doubts = doubts_about(config, "controller", [Pair(own, shared)])
        if "early-endings" in doubts:
            return False
    return _gain(own.returns, shared.returns).verdict == "wins"


def _gain(new: Sequence[float], old: Sequence[float]) -> Difference:
    return paired(np.array([new]), np.array([old]), same_episodes=False)[0]


def _interval(gain: Difference) -> list[float] | None:
    mean, margin = gain
    return [mean - margin, mean + margin] if math.isfinite(margin) else None
