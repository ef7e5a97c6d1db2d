"""Choose what each client runs: its own policy, the shared one, or its controller.

Each policy is chosen on one set of episodes and measured on another, since the higher of two noisy
scores flatters its policy.
"""

from collections.abc import Collection, Sequence
from statistics import fmean

import numpy as np

from fedrac.config import Config
from fedrac.evaluation.comparisons import Difference, Pair, doubts_about, paired
from fedrac.evaluation.safety import broken_limits
from fedrac.evaluation.summary import own_summary
from fedrac.federation.outcomes import Report
from fedrac.federation.server.dispatch import Dispatcher, plan_to_act
from fedrac.federation.state import State
from fedrac.federation.tasks import Score
from fedrac.population.clients import client_name
from fedrac.store.evaluation import KEEP
from fedrac.store.personal import Choice, Summary
from fedrac.store.references import Played


def choose(
    send: Dispatcher, shared: State, tuned: State, clients: Sequence[int], held_out: Collection[int]
) -> list[Choice]:
    """Choose for each of `clients`. It takes its own policy only if that never fails, and wins."""
    config = send.config
    old = _play(send, shared, clients, fresh=True, interleaved=config.safety.follows_controller)
    new = _play(send, tuned, clients, fresh=True, interleaved=config.safety.follows_controller)
    winners = [client for client in new if _wins(config, new[client], old.get(client))]
    before = _play(send, shared, winners)
    won = _play(send, tuned, winners, interleaved=True)
    before |= _play(send, shared, [c for c in clients if c not in winners], interleaved=True)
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
            choice.interval = _gain(later, earlier).interval
        if config.compares_with_controller:
            _decide(config, choice, (new if client in won else old).get(client), after.get(client))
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
        interval=paired(after, before, same_episodes)[0].interval,
        own=sum(choice.policy == "own" for choice in choices),
    )


def _play(
    send: Dispatcher, state: State, clients: Sequence[int], **fields: bool
) -> dict[int, Report]:
    reports, _ = send(plan_to_act(Score, state, clients, **fields)) if clients else ([], [])
    return {report.client: report for report in reports if report.returns}


def _decide(config: Config, choice: Choice, first: Report | None, second: Report | None) -> None:
    """Add to `choice` whether its policy should replace the controller.

    Args:
        config: The run's settings.
        choice: The client's.
        first: On the episodes that chose the policy, or None if it failed there.
        second: On those that measured it, by turns with the controller.
    """
    entry = own_summary(config, second)["clients"][0] if second else {}
    broken = {*entry.get("broken_limits", ()), *(_broken_in(config, first) if first else ())}
    choice.decision = entry.get("decision", KEEP) if first and not broken else KEEP
    choice.controller = entry.get("references", {}).get("controller")
    choice.tallies = entry.get("tallies", {})
    choice.broken_limits = sorted(broken)


def _wins(config: Config, own: Report, shared: Report | None) -> bool:
    """Return whether a client's own policy wins beyond luck. `shared` is None if that one failed.

    Keeping the limits comes first. Where a controller shows that episodes are meant to last, ending
    them early is no gain.
    """
    if shared is None:
        return True
    if (breaks := bool(_broken_in(config, own))) != bool(_broken_in(config, shared)):
        return not breaks
    if config.population.controller:
        doubts = doubts_about(config, "controller", [Pair(Played.of(own), Played.of(shared))])
        if "early-endings" in doubts:
            return False
    return _gain(own.returns, shared.returns).verdict == "wins"


def _gain(new: Sequence[float], old: Sequence[float]) -> Difference:
    return paired(np.array([new]), np.array([old]), same_episodes=False)[0]


def _broken_in(config: Config, report: Report) -> list[str]:
    controller = Played.of(report.rival) if report.rival else None
    return broken_limits(config, Played.of(report), controller)
