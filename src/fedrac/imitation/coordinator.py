"""The coordinator's half of a start from the controller. docs/start.md describes it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median

import numpy as np

from fedrac.core.arrays import Arrays
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.moments import Moments
from fedrac.federation.outcomes import Failure, Report
from fedrac.federation.server.anomalies import name_glitches
from fedrac.federation.server.dispatch import Dispatcher, plan_to_act
from fedrac.federation.server.optimizers import Adam, aggregator_of
from fedrac.federation.server.quorum import quorum
from fedrac.federation.server.scales import calibration_order
from fedrac.federation.server.statistics import aggregated, bounded, merged
from fedrac.federation.state import Imitation, State
from fedrac.federation.tasks import Demonstrate, Imitate, Player
from fedrac.imitation.exploration import chosen_level, earns_less, units_of
from fedrac.learners.ppo.learner import PPOLearner
from fedrac.learners.protocol import Exchange, Steering
from fedrac.rollouts.trajectory import LEGAL_ACTIONS

log = logging.getLogger("fedrac")

MOST_CLIENTS = 24  # that demonstrate
MOST_NUMBERS = 100_000_000  # in their observations, which they hold all the while
AT_A_TIME = 6  # of them try a level of exploration, or take part in an exchange
EXCHANGES = 500
RATE = 0.02  # Adam's, at its highest
WARM_UP = 20  # the exchanges for which the rate rises. It then falls to 0
MOST_ERROR = 0.1  # of a good imitation
CHOICES_SCALE = 0.1  # a fitted choice is about as touchy as an action with this much noise


def from_controller(send: Dispatcher, state: State) -> State:
    """Return `state` with networks that imitate the controllers, and the statistics they need."""
    config = send.config
    has_choices = bool(state.spaces.actions.choices)
    room = MOST_NUMBERS // (config.ppo.steps * state.spaces.input_size)
    clients = calibration_order(send)[: min(MOST_CLIENTS, max(AT_A_TIME, room))]
    demonstrate = _Demonstrations(send, state)

    calm = demonstrate.calmly(clients)
    few = [report.client for report in calm]
    units = units_of(state.spaces, _actions_in(send, calm))
    most = np.inf if has_choices else config.ppo.initial_std
    level, shaken = chosen_level(calm, lambda level: demonstrate(few, level * units), most)
    shown = demonstrate(clients, exploration := level * units)
    _require_quorum(send, shown, demonstrate.failures)
    name_glitches(send, shown)
    state, error = _imitating(send, state, shown, exploration)

    usual = [report for report in shown if report.client in few] or shown[:AT_A_TIME]
    driven = demonstrate([report.client for report in usual], exploration, state)
    # Beside a flawless controller any loss is large, so it must be worse than a shaky one too.
    is_worse = all(earns_less(driven, each, beyond_luck=True) for each in (usual, shaken or usual))
    imitation = Imitation(
        exploration=level,
        scale=CHOICES_SCALE if has_choices else min(level, *exploration.tolist()),
        error=error,
        own_return=_return(driven),
        controller_return=_return(usual),
        is_poor=is_worse or error > MOST_ERROR,
        has_choices=has_choices,
    )
    if imitation.is_poor:
        log.warning(imitation.in_words())
    spaces = replace(state.spaces, masked=any(LEGAL_ACTIONS in r.metrics for r in shown))
    return replace(state, spaces=spaces, env_steps=demonstrate.steps).as_imitation(imitation)


class _Demonstrations:
    """Asks for rollouts, never twice in a row for the same, and counts their steps."""

    def __init__(self, send: Dispatcher, state: State) -> None:
        self.send = send
        self.state = state
        self.steps = 0
        self.failures: list[Failure] = []
        self._latest: dict[int, tuple[tuple[float, ...], Report]] = {}

    def __call__(
        self, clients: Sequence[int], exploration: np.ndarray, imitation: State | None = None
    ) -> list[Report]:
        """Return reports on rollouts by the controller, or by its `imitation` if that is given."""
        player: Player = "policy" if imitation else "controller"
        asked = tuple(exploration.tolist())
        known = {c: r for c, (had, r) in self._latest.items() if had == asked and not imitation}
        new = [client for client in clients if client not in known]
        state = imitation or self.state
        tasks = plan_to_act(Demonstrate, state, new, player=player, exploration=asked)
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


def _imitating(
    send: Dispatcher, state: State, shown: Sequence[Report], exploration: np.ndarray
) -> tuple[State, float]:
    """Return `state` with the demonstrations' statistics and networks, and the actor's error."""
    federation = send.config.federation
    learner = PPOLearner(send.config, state.spaces)
    sound = bounded(state.statistics, [r.statistics for r in shown if r.statistics])
    statistics = merged(federation, state.statistics, [each.statistics for each in sound])
    state = replace(state, statistics=statistics)
    actions = _actions_in(send, shown)
    actions = replace(actions, variance=np.maximum(actions.variance, exploration**2))
    task = Imitate(
        0,
        0,
        state.spaces,
        _first_weights(learner, state, exploration, shown),
        statistics,
        steering=dict.fromkeys(state.weights, Steering()),
        pinned=True,
        exploration=tuple(exploration.tolist()),
        actions=actions,
    )
    weights, error = _fitted(send, task, [report.client for report in shown])
    weights["actor"] = _in_own_units(learner, weights["actor"], actions)
    return replace(state, weights=weights), error


def _fitted(send: Dispatcher, task: Imitate, clients: list[int]) -> tuple[Arrays, float]:
    """Return the fitted networks, and the actor's error, which the last exchange measures."""
    combine = aggregator_of(send.config.federation)
    weights = dict(task.weights)
    memory: dict[str, Arrays] = {name: {} for name in task.weights}
    gone: list[Failure] = []
    for number in range(EXCHANGES):
        exchange = Exchange(number, EXCHANGES)
        taking = clients if exchange.last else np.roll(clients, -AT_A_TIME * number)[:AT_A_TIME]
        reports, failures = send(
            [
                replace(task, client=int(client), weights=weights, exchange=exchange)
                for client in taking
            ]
        )
        gone += failures
        clients = [client for client in clients if client not in {f.client for f in failures}]
        _require_quorum(send, clients, gone)
        if reports and not exchange.last:
            adam = Adam(_rate(exchange))
            weights = dict(weights)
            for name in task.weights:
                mean = weights[name] + combine(
                    [report.changes[name] for report in reports], [1] * len(reports)
                )
                moved, memory[name] = adam.step(weights[name], np.asarray(mean), memory[name])
                weights[name] = moved.astype(np.float32)
    return weights, fmean(report.metrics["imitation_error"] for report in reports)


def _rate(exchange: Exchange) -> float:
    fall = (1 + math.cos(math.pi * exchange.number / exchange.total)) / 2
    return RATE * min(1, (exchange.number + 1) / WARM_UP) * fall


def _first_weights(
    learner: PPOLearner, state: State, exploration: np.ndarray, shown: Sequence[Report]
) -> Arrays:
    """Return first weights with no preference that the data would leave standing.

    PPO would take such a preference for a signal. So the critic is flat, at the usual value, and a
    reading that has never varied has no effect.
    """
    weights = {name: flat.copy() for name, flat in state.weights.items()}
    still = np.flatnonzero(~state.statistics.observations.has_scale)
    for name, flat in weights.items():
        getattr(learner, name).unpack(flat).layers[0][0][:, still] = 0
    matrix, bias = learner.critic.unpack(weights["critic"]).layers[-1]
    scale = state.statistics.returns.scale if learner.settings.normalise_rewards else 1
    matrix[:] = 0
    bias[:] = median(report.metrics["mean_value"] for report in shown) / scale
    if not learner.choices:
        learner.actor.unpack(weights["actor"]).log_std[:] = np.log(exploration)
    return weights


def _in_own_units(learner: PPOLearner, fitted: np.ndarray, actions: Moments) -> np.ndarray:
    """Return an actor that was fitted to standardised actions, with their scale built in."""
    actor = fitted.copy()
    if not learner.choices:
        matrix, biases = learner.actor.unpack(actor).layers[-1]
        scale = np.sqrt(actions.variance)
        matrix[:] = matrix * scale[:, None]
        biases[:] = biases * scale + actions.mean
    return actor


def _actions_in(send: Dispatcher, reports: Sequence[Report]) -> Moments:
    return aggregated(send.config.federation, [r.actions for r in reports if r.actions])


def _return(reports: Sequence[Report]) -> float | None:
    returns = [report.metrics["return"] for report in reports if "return" in report.metrics]
    return fmean(returns) if returns else None


def _require_quorum(send: Dispatcher, left: Sequence[object], gone: Sequence[Failure]) -> None:
    if len(left) < (needed := quorum(send.config, len(left) + len(gone))):
        raise RunFailed(
            f"The start from the controller has {len(left)} clients left, and federation.quorum "
            f"needs {needed}. Left out: client {gone[-1].client}, {gone[-1].cause}"
        )
