"""Find out what there is to imitate: have the controllers demonstrate, or their logs be read."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
from pydantic import BaseModel

from fedrac.config import Config
from fedrac.config.base import with_values
from fedrac.config.sources import to_table
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.moments import Moments
from fedrac.federation.outcomes import Report
from fedrac.federation.server.anomalies import name_glitches
from fedrac.federation.server.dispatch import Dispatcher, plan_to_act
from fedrac.federation.server.participation import quorum
from fedrac.federation.server.records import Record, left_out
from fedrac.federation.server.scales import calibration_order
from fedrac.federation.server.statistics import aggregated, bounded, merged
from fedrac.federation.state import State
from fedrac.federation.tasks import ReadLog
from fedrac.imitation.demonstrations import (
    AT_A_TIME,
    FIRST_LEVEL,
    LEVELS,
    Demonstrator,
    Earnings,
    chosen_level,
    earnings_in,
    units_of,
)
from fedrac.imitation.learner import ImitationLearner
from fedrac.rollouts.trajectory import LEGAL_ACTIONS

MOST_CLIENTS = 24  # that are imitated
MOST_NUMBERS = 100_000_000  # in their observations, which they hold all the while
LOGGED_NOISE = 0.2  # the least exploration after logs, as a share of their actions' deviation


class Start(BaseModel):
    """What the demonstrations found. With the state, it is all that the rest of a start needs."""

    settings: str  # those that it holds for
    level: float  # of exploration
    exploration: tuple[float, ...]  # that level, for each part of an action
    action_mean: list[float]
    action_variance: list[float]
    demonstrators: list[int]
    usual: Earnings = {}  # by a few controllers, with that exploration. Logs give none
    shaken: Earnings = {}  # by the same, at the first level that was tried
    logged_steps: int = 0
    gone: list[Record] = []  # those that have failed since, as the metrics would list them

    @property
    def clients(self) -> list[int]:
        """Return the demonstrators that have not failed since."""
        failed = {failure["client"] for failure in self.gone}
        return [client for client in self.demonstrators if client not in failed]

    @property
    def actions(self) -> Moments:
        return Moments(1, np.array(self.action_mean), np.array(self.action_variance))

    @property
    def learner(self) -> partial[ImitationLearner]:
        return partial(
            ImitationLearner, actions=self.actions, exploration=np.array(self.exploration)
        )


def surveyed(send: Dispatcher, state: State) -> tuple[State, Start]:
    """Return `state` with the statistics of what is to be imitated, and all else that was found."""
    start = send.config.federation.start
    if "parts" in state.spaces.action:
        raise BadInput(
            f"federation.start = '{start}' does not work with {state.spaces.action['kind']} "
            "actions. The policy can still start at random, and be compared with the controller."
        )
    return _logged(send, state) if start == "logs" else _demonstrated(send, state)


def _demonstrated(send: Dispatcher, state: State) -> tuple[State, Start]:
    """Choose the exploration, and have the controllers demonstrate with it."""
    config = send.config
    clients = calibration_order(send)[: _most_clients(state, config.ppo.steps)]
    demonstrate = Demonstrator(send, state)
    calm = demonstrate.calmly(clients)
    few = [report.client for report in calm]
    units = units_of(state.spaces, _actions_in(config, calm))
    most = np.inf if state.spaces.actions.choices else config.ppo.initial_std
    level, shaken = chosen_level(
        earnings_in(calm), lambda level: earnings_in(demonstrate(few, level * units)), most
    )
    shown = demonstrate(clients, level * units)
    require_quorum(config, shown, left_out(demonstrate.failures))
    state, start = _begun(send, state, shown, level, level * units)
    start.usual = earnings_in([each for each in shown if each.client in few] or shown[:AT_A_TIME])
    start.shaken = shaken
    return replace(state, env_steps=demonstrate.steps), start


def _logged(send: Dispatcher, state: State) -> tuple[State, Start]:
    """Have the clients read their logs. Nothing can be tried, so those set the exploration."""
    config = send.config
    actions = state.spaces.actions
    none = (0.0,) * (len(actions.choices) or actions.outputs)
    unasked = calibration_order(send)
    shown: list[Report] = []
    gone = []
    while unasked and (room := _most_clients(state, config.logs.steps) - len(shown)):
        reports, failures = send(plan_to_act(ReadLog, state, unasked[:room], exploration=none))
        shown += [report for report in reports if report.steps]
        gone += left_out(failures)
        unasked = unasked[room:]
    if not (shown or gone):
        raise BadInput("This run starts from logs, and no client that trains has one.")
    require_quorum(config, shown, gone)
    if actions.choices:
        exploration = np.full(len(none), FIRST_LEVEL)
    else:
        # A client's own deviation, as the fleet's would count how far the clients are apart.
        variances = np.median([each.actions.variance for each in shown if each.actions], axis=0)
        exploration = _allowed(config, LOGGED_NOISE * np.sqrt(variances))
    state, start = _begun(send, state, shown, _level_of(exploration), exploration)
    start.logged_steps = sum(report.steps for report in shown)
    return state, start


def as_noisy_as_its_error(config: Config, start: Start, error: float) -> Start:
    """Return a start from logs with more exploration, if the imitation errs by more than that.

    Such noise adds little to its own mistakes, and it has that much more to learn.
    """
    factor = max(1, math.sqrt(min(error, 1)) / LOGGED_NOISE)
    exploration = _allowed(config, factor * np.array(start.exploration))
    changes = {"exploration": tuple(exploration.tolist()), "level": _level_of(exploration)}
    return start.model_copy(update=changes)


def _allowed(config: Config, noise: np.ndarray) -> np.ndarray:
    return noise.clip(LEVELS[0], (config.sac if config.uses_sac else config.ppo).initial_std)


def _level_of(exploration: np.ndarray) -> float:
    return float(f"{exploration.max():.2g}")


def _begun(
    send: Dispatcher, state: State, shown: Sequence[Report], level: float, exploration: np.ndarray
) -> tuple[State, Start]:
    """Return the state from which the imitation of the `shown` steps begins."""
    config = send.config
    name_glitches(send, shown)
    actions = _actions_in(config, shown)
    start = Start(
        settings=settings_of(config),
        level=level,
        exploration=exploration.tolist(),
        action_mean=actions.mean.tolist(),
        action_variance=np.maximum(actions.variance, exploration**2).tolist(),
        demonstrators=[report.client for report in shown],
    )
    sound = bounded(state.statistics, [report.statistics for report in shown if report.statistics])
    statistics = merged(config.federation, state.statistics, [each.statistics for each in sound])
    value = median(report.metrics["mean_value"] for report in shown)
    imitation = start.learner(config, state.spaces)
    return replace(
        state,
        spaces=replace(state.spaces, masked=any(LEGAL_ACTIONS in r.metrics for r in shown)),
        weights=imitation.without_preferences(state.weights, statistics, value),
        statistics=statistics,
    ), start


def _most_clients(state: State, steps: int) -> int:
    fitting_in_memory = MOST_NUMBERS // (steps * state.spaces.step_size)
    return min(MOST_CLIENTS, max(AT_A_TIME, fitting_in_memory))


def _actions_in(config: Config, reports: Sequence[Report]) -> Moments:
    return aggregated(config.federation, [report.actions for report in reports if report.actions])


def settings_of(config: Config) -> str:
    """Return the settings that a start depends on, as text."""
    table = to_table(with_values(config, {"federation.rounds": 1, "federation.quorum": 0.0}))
    sections = ("seed", "population", "federation", "ppo", "sac", "logs", "network")
    return json.dumps([table[name] for name in sections], sort_keys=True, default=str)


def require_quorum(config: Config, left: Sequence[object], gone: Sequence[Record]) -> None:
    """Raise RunFailed if too few of the clients that were to be imitated are `left`."""
    if len(left) < (needed := quorum(config, len(left) + len(gone))):
        raise RunFailed(
            f"The start from the {config.federation.start} has {len(left)} clients left, and "
            f"federation.quorum needs {needed}. Left out: client {gone[-1]['client']}, "
            f"{gone[-1]['cause']}"
        )
