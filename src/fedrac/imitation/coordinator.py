"""The coordinator's half of a start from the controller. docs/controllers.md describes it."""

import json
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from time import monotonic

import numpy as np
from pydantic import BaseModel

from fedrac.config import Config
from fedrac.config.base import with_values
from fedrac.config.federation import Federation
from fedrac.config.sources import to_table
from fedrac.core.documents import checked
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.moments import Moments
from fedrac.federation.outcomes import Report
from fedrac.federation.server.aggregation import Aggregation
from fedrac.federation.server.anomalies import name_glitches
from fedrac.federation.server.coordinator import Coordinator
from fedrac.federation.server.dispatch import Dispatcher, Results, Send, results_of
from fedrac.federation.server.participation import quorum
from fedrac.federation.server.records import Record, left_out
from fedrac.federation.server.scales import calibration_order
from fedrac.federation.server.statistics import aggregated, bounded, merged
from fedrac.federation.state import Imitation, State
from fedrac.federation.tasks import Imitate, Task
from fedrac.imitation import learner
from fedrac.imitation.demonstrations import (
    AT_A_TIME,
    Demonstrator,
    Earnings,
    chosen_level,
    earnings_in,
    earns_less,
    units_of,
)
from fedrac.imitation.learner import ImitationLearner
from fedrac.learners.protocol import Exchange
from fedrac.rollouts.trajectory import LEGAL_ACTIONS
from fedrac.store.checkpoint import load_checkpoint, load_notes, save_checkpoint

log = logging.getLogger("fedrac")

MOST_CLIENTS = 24  # that demonstrate
MOST_NUMBERS = 100_000_000  # in their observations, which they hold all the while
MOST_ERROR = 0.1  # of a good imitation
CHOICES_SCALE = 0.1  # a fitted choice is about as touchy as an action with this much noise
SECONDS_BETWEEN_SAVES = 2.0


class Start(BaseModel):
    """What the demonstrations found. With the state, it is all that the rest of a start needs."""

    settings: str  # those that it holds for
    level: float  # of exploration
    exploration: tuple[float, ...]  # that level, for each part of an action
    action_mean: list[float]
    action_variance: list[float]
    usual: Earnings  # by a few controllers, with that exploration
    shaken: Earnings  # by the same, at the first level that was tried
    demonstrators: list[int]
    gone: list[Record] = []  # those that have failed since, as the metrics would list them

    @property
    def clients(self) -> list[int]:
        """Return the demonstrators that have not failed since."""
        failed = {failure["client"] for failure in self.gone}
        return [client for client in self.demonstrators if client not in failed]

    @property
    def actions(self) -> Moments:
        return Moments(1, np.array(self.action_mean), np.array(self.action_variance))


def from_controller(send: Dispatcher, begin: Callable[[], State], file: Path | None) -> State:
    """Return a state whose networks imitate the controllers, with the statistics that they need.

    Args:
        send: Gets tasks to the clients.
        begin: Returns a state with random networks. It is not called if a start goes on.
        file: Where the start is saved as it goes, and from which a killed one goes on.
    """
    state, start = _stored(send.config, file) or _demonstrated(send, begin())
    state, error = _fitted(send, state, start, file)
    return _judged(send, state, start, error)


def _demonstrated(send: Dispatcher, state: State) -> tuple[State, Start]:
    """Choose the exploration, and have the controllers demonstrate with it."""
    config = send.config
    if "parts" in state.spaces.action:
        raise BadInput(
            f"federation.start = 'controller' does not work with {state.spaces.action['kind']} "
            "actions. The policy can still start at random, and be compared with the controller."
        )
    fitting_in_memory = MOST_NUMBERS // (config.ppo.steps * state.spaces.step_size)
    clients = calibration_order(send)[: min(MOST_CLIENTS, max(AT_A_TIME, fitting_in_memory))]
    demonstrate = Demonstrator(send, state)
    calm = demonstrate.calmly(clients)
    few = [report.client for report in calm]
    units = units_of(state.spaces, _actions_in(config, calm))
    most = np.inf if state.spaces.actions.choices else config.ppo.initial_std
    level, shaken = chosen_level(
        earnings_in(calm), lambda level: earnings_in(demonstrate(few, level * units)), most
    )
    exploration = level * units
    shown = demonstrate(clients, exploration)
    _require_quorum(config, shown, left_out(demonstrate.failures))
    name_glitches(send, shown)

    actions = _actions_in(config, shown)
    usual = [report for report in shown if report.client in few] or shown[:AT_A_TIME]
    start = Start(
        settings=_settings_of(config),
        level=level,
        exploration=exploration.tolist(),
        action_mean=actions.mean.tolist(),
        action_variance=np.maximum(actions.variance, exploration**2).tolist(),
        usual=earnings_in(usual),
        shaken=shaken,
        demonstrators=[report.client for report in shown],
    )
    sound = bounded(state.statistics, [report.statistics for report in shown if report.statistics])
    statistics = merged(config.federation, state.statistics, [each.statistics for each in sound])
    value = median(report.metrics["mean_value"] for report in shown)
    imitation = _learner_of(start)(config, state.spaces)
    return replace(
        state,
        spaces=replace(state.spaces, masked=any(LEGAL_ACTIONS in r.metrics for r in shown)),
        weights=imitation.without_preferences(state.weights, statistics, value),
        statistics=statistics,
        env_steps=demonstrate.steps,
    ), start


def _fitted(send: Dispatcher, state: State, start: Start, file: Path | None) -> tuple[State, float]:
    """Run the imitation's remaining rounds. Return the state before round 1, and the error."""
    federation = Federation(
        aggregator=send.config.federation.aggregator,
        trim=send.config.federation.trim,
        exchanges=1,
        selection="uniform",
        server_optimizer="adam",
        server_learning_rate=learner.RATE,
        quorum=0,  # that of the whole start is checked here
    )
    config = with_values(send.config, {"federation": federation, "diagnostics.every": 0})
    coordinator = Coordinator(config, send, _InRotation(start), _learner_of(start))
    steps = state.env_steps  # the rounds below take none
    due = monotonic()
    while state.round < learner.EXCHANGES:
        if file and monotonic() >= due:
            notes = start.model_dump(mode="json")
            save_checkpoint(replace(state, env_steps=steps), file, private=True, notes=notes)
            due = monotonic() + SECONDS_BETWEEN_SAVES
        state, record = coordinator.run_round(state)
        start.gone += record["left_out"]
        _require_quorum(send.config, start.clients, start.gone)
    actor = _learner_of(start)(config, state.spaces).in_own_units(state.weights["actor"])
    weights = state.weights | {"actor": actor}
    state = replace(state, weights=weights, round=0, env_steps=steps)
    state = replace(state, optimizer={}, memory={}, state_versions={})
    return state, record["imitation_error"]


class _InRotation(Aggregation):
    """Asks a few of the demonstrators at a time, each to learn from its demonstration."""

    fewest = 0

    def __init__(self, start: Start) -> None:
        self._start = start

    def select(
        self, config: Config, state: State, proposed: list[int], absent: Collection[int]
    ) -> list[int]:
        """Return the next few clients, or all of them for the last exchange."""
        clients = self._start.clients
        if state.round + 1 == learner.EXCHANGES:
            return clients
        return sorted(np.roll(clients, -AT_A_TIME * state.round)[:AT_A_TIME].tolist())

    def exchange(self, send: Send, tasks: Sequence[Task]) -> Results:
        """Send the tasks as the exchanges of round 0, which is how sites and logs know them."""
        imitate = partial(
            Task.as_kind,
            kind=Imitate,
            round=0,
            exchange=Exchange(tasks[0].round - 1, learner.EXCHANGES),
            exploration=self._start.exploration,
            actions=self._start.actions,
            pinned=True,
            quorum=0,
        )
        return results_of(send, [imitate(task) for task in tasks])

    def release(
        self, state: State, results: Results, networks: Sequence[str], exchange: Exchange
    ) -> list[Report]:
        """Weigh the clients alike, as each gradient comes from a minibatch of the same size."""
        return [replace(report, steps=1) for report in results.reports]

    def pool_moments(
        self, config: Config, state: State, rollout_reports: Sequence[Report]
    ) -> State:
        """Keep the demonstrations' statistics, as there are no new steps."""
        return state


def _judged(send: Dispatcher, state: State, start: Start, error: float) -> State:
    """Let the imitation drive, and return `state` with how it compares to the controller."""
    demonstrate = Demonstrator(send, state)
    driven = earnings_in(demonstrate(list(start.usual), np.array(start.exploration), "policy"))
    # Beside a flawless controller any loss is large, so it must be worse than a shaky one too.
    rivals = start.usual, start.shaken or start.usual
    is_worse = all(earns_less(driven, rival, beyond_luck=True) for rival in rivals)
    has_choices = bool(state.spaces.actions.choices)
    imitation = Imitation(
        exploration=start.level,
        scale=CHOICES_SCALE if has_choices else min(start.level, *start.exploration),
        error=error,
        own_return=_mean_return(driven),
        controller_return=_mean_return(start.usual),
        is_poor=is_worse or error > MOST_ERROR,
        has_choices=has_choices,
    )
    if imitation.is_poor:
        log.warning(imitation.in_words())
    return replace(state, env_steps=state.env_steps + demonstrate.steps).as_imitation(imitation)


def _stored(config: Config, file: Path | None) -> tuple[State, Start] | None:
    """Return the start that was under way, unless the settings have changed since."""
    if not (file and file.is_file()):
        return None
    start = checked(file, load_notes(file), Start)
    return (load_checkpoint(file), start) if start.settings == _settings_of(config) else None


def _settings_of(config: Config) -> str:
    """Return the settings that a start depends on, as text."""
    table = to_table(with_values(config, {"federation.rounds": 1, "federation.quorum": 0.0}))
    sections = ("seed", "population", "federation", "ppo", "network")
    return json.dumps([table[name] for name in sections], sort_keys=True, default=str)


def _learner_of(start: Start) -> partial[ImitationLearner]:
    return partial(ImitationLearner, actions=start.actions, exploration=np.array(start.exploration))


def _actions_in(config: Config, reports: Sequence[Report]) -> Moments:
    return aggregated(config.federation, [report.actions for report in reports if report.actions])


def _mean_return(earnings: Earnings) -> float | None:
    returns = [metrics["return"] for metrics in earnings.values() if "return" in metrics]
    return fmean(returns) if returns else None


def _require_quorum(config: Config, left: Sequence[object], gone: Sequence[Record]) -> None:
    if len(left) < (needed := quorum(config, len(left) + len(gone))):
        raise RunFailed(
            f"The start from the controller has {len(left)} clients left, and federation.quorum "
            f"needs {needed}. Left out: client {gone[-1]['client']}, {gone[-1]['cause']}"
        )
