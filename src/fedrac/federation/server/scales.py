"""The statistics in a run's state: set before the first round, and updated after each."""

from collections.abc import Sequence
from dataclasses import replace

from fedrac.config import Config
from fedrac.core.errors import RunFailed
from fedrac.core.moments import Statistics
from fedrac.core.seeds import generator
from fedrac.federation.outcomes import Report
from fedrac.federation.server.anomalies import name_glitches
from fedrac.federation.server.dispatch import Dispatcher, plan_to_act
from fedrac.federation.server.statistics import (
    LEAST_CLIENTS_TO_WIDEN,
    bounded,
    in_shared_units,
    judged,
    merged,
    updated_own_units,
)
from fedrac.federation.state import State
from fedrac.federation.tasks import Calibrate
from fedrac.population.clients import trainable

MOST_CALIBRATED = 15


def calibrate(send: Dispatcher, state: State) -> State:
    """Set the statistics from three clients' rollouts, so that round 1 learns on scaled data.

    If those disagree, up to MOST_CALIBRATED are pooled, less the outliers. Two are always pooled as
    they are: neither can outvote the other, and neither may be sent the other's own moments.
    """
    if send.config.federation.mode == "alone":  # each client then sets its own
        return state
    order = calibration_order(send)
    reports, failures = send(plan_to_act(Calibrate, state, order[:LEAST_CLIENTS_TO_WIDEN]))
    seen = list(_moments_in(reports).values())
    if (
        seen
        and not failures
        and (len(seen) < LEAST_CLIENTS_TO_WIDEN or _agree(state.statistics, seen))
    ):
        statistics = merged(send.config.federation, state.statistics, seen)
    else:
        if others := order[LEAST_CLIENTS_TO_WIDEN:MOST_CALIBRATED]:
            reports += send(plan_to_act(Calibrate, state, others))[0]
        if not reports:
            raise RunFailed(
                f"No client that was tried could collect a rollout: {failures[0].cause}"
            )
        sound = bounded(state.statistics, list(_moments_in(reports).values()))
        statistics = merged(send.config.federation, state.statistics, [s.statistics for s in sound])
    name_glitches(send, reports)
    return replace(state, statistics=statistics, env_steps=sum(r.steps for r in reports))


def calibration_order(send: Dispatcher) -> list[int]:
    shuffled = generator(send.config.seed, "calibration").permutation(len(send.clients))
    return trainable(send.config.population, shuffled.tolist())


def calibrate_apart(send: Dispatcher, state: State, clients: Sequence[int]) -> State:
    """Have each of `clients` that has no statistics yet set its own, from one rollout."""
    new = [c for c in clients if not state.statistics_of(c).observations.count]
    reports, _ = send(plan_to_act(Calibrate, state, new)) if new else ([], [])
    name_glitches(send, reports)
    return replace(
        state,
        own_statistics=state.own_statistics | _moments_in(reports),
        env_steps=state.env_steps + sum(report.steps for report in reports),
    )


def pool_moments(config: Config, state: State, reports: Sequence[Report]) -> State:
    """Take a round's moments into the shared statistics, each client's own, or both."""
    federation = config.federation
    if federation.mode != "alone":
        state = _with_shared(config, state, reports)
    are_apart = federation.mode == "alone" or federation.statistics == "per-client"
    if are_apart:
        state = _with_own(state, reports)
    return _with_recent_moments(state, reports, keep_all=are_apart)


def _with_shared(config: Config, state: State, reports: Sequence[Report]) -> State:
    """Take a round's moments into the shared statistics, and into any client's own units."""
    new = _moments_in(reports)
    shared = {client: in_shared_units(state, client, each) for client, each in new.items()}
    sound = [verdict.statistics for verdict in judged(config, state, shared)]
    statistics = merged(config.federation, state.statistics, sound)
    return replace(state, statistics=statistics, own_units=updated_own_units(state, new))


def _with_own(state: State, reports: Sequence[Report]) -> State:
    """Take each client's moments into its own statistics. Its last rollout bounds them."""
    own = dict(state.own_statistics)
    for client, new in _moments_in(reports).items():
        if client in own:
            recent_moments = (
                [new, state.recent_moments[client]] if client in state.recent_moments else []
            )
            new = own[client] + bounded(own[client], [new], recent_moments)[0].statistics
        own[client] = new
    return replace(state, own_statistics=own)


def _with_recent_moments(state: State, reports: Sequence[Report], keep_all: bool) -> State:
    """Remember the latest rollouts' moments, where a round has too few to judge each other."""
    new = _moments_in(reports)
    latest = [(c, old) for c, old in state.recent_moments.items() if c not in new]
    latest += new.items()
    if not keep_all:
        latest = latest[-LEAST_CLIENTS_TO_WIDEN:] if len(new) < LEAST_CLIENTS_TO_WIDEN else []
    return replace(state, recent_moments=dict(latest))


def _agree(nothing: Statistics, seen: Sequence[Statistics]) -> bool:
    """Return whether the clients' moments are all of one size.

    Compare every client's variance with every other's, so that one wide rollout cannot hide a
    narrow one.
    """
    return not any(each.set_aside for rule in (nothing, *seen) for each in bounded(rule, seen))


def _moments_in(reports: Sequence[Report]) -> dict[int, Statistics]:
    return {report.client: report.statistics for report in reports if report.statistics}
