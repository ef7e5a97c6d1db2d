"""Choose each client's policy on one set of episodes, and measure it on another.

Of two noisy scores the higher flatters its policy, so no episode serves both purposes.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from fedrac.federation.server.dispatch import Dispatcher
from fedrac.federation.server.references import Returns
from fedrac.federation.server.transitions import plan_to_act
from fedrac.federation.state import State
from fedrac.population.names import client_name
from fedrac.runs.comparisons import Difference, paired
from fedrac.store.personal import Choice, Summary


def choose(
    send: Dispatcher, shared: State, tuned: State, clients: Sequence[int], held_out: Collection[int]
) -> list[Choice]:
    """A client takes its own policy only if that wins by more than luck, and never fails."""
    old, new = (_play(send, state, clients, fresh=True) for state in (shared, tuned))
    winners = [c for c in old if c in new and _gain(new[c], old[c]).verdict == "wins"]
    before, won = _play(send, shared, clients), _play(send, tuned, winners)
    choices = []
    for client in clients:
        params, after = send.clients[client], won if client in won else before
        choice = Choice(
            id=client,
            name=client_name(send.config.population, client, params),
            params=params,
            held_out=client in held_out,
            policy="own" if client in won else "shared",
        )
        if client in before and client in after:
            choice.episodes = {"before": list(before[client]), "after": list(after[client])}
            choice.before, choice.after = fmean(before[client]), fmean(after[client])
            choice.interval = _interval(_gain(after[client], before[client]))
        choices.append(choice)
    return choices


def summary_of(choices: Sequence[Choice], same_episodes: bool) -> Summary | None:
    """None if no client could be measured."""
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


def _play(send: Dispatcher, state: State, clients: Sequence[int], fresh: bool = False) -> Returns:
    tasks = [replace(task, fresh=fresh) for task in plan_to_act("score", state, clients)]
    return {report.client: report.returns for report in (send(tasks)[0] if tasks else ())}


def _gain(new: Sequence[float], old: Sequence[float]) -> Difference:
    return paired(np.array([new]), np.array([old]), same_episodes=False)[0]


def _interval(gain: Difference) -> list[float] | None:
    mean, margin = gain
    return [mean - margin, mean + margin] if math.isfinite(margin) else None
