"""Find out what there is to begin at: have the controllers demonstrate, or their logs be read."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np
from pydantic import BaseModel

from fedrac.config import Config
from fedrac.config.base import with_values
from fedrac.config.sources import to_table
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.moments import Moments
from fedrac.federation.outcomes import Report
from fedrac.federation.server.aggregation import Groups, first_clients
from fedrac.federation.server.anomalies import name_glitches
from fedrac.federation.server.coordinator import Coordinator
from fedrac.federation.server.dispatch import Results, plan_to_act
from fedrac.federation.server.participation import quorum
from fedrac.federation.server.records import Record, left_out
from fedrac.federation.server.statistics import aggregated, bounded, merged
from fedrac.federation.start_tasks import Demonstrate, ReadLog, StartTask, Trial
from fedrac.federation.state import State
from fedrac.imitation.exploration import Exploration, after_logs, searched, went_well
from fedrac.imitation.learner import ImitationLearner
from fedrac.rollouts.trajectory import LEGAL_ACTIONS

AT_A_TIME = 6  # clients try a level of exploration, or take part in an exchange
MOST_CLIENTS = 24  # that are imitated
MOST_NUMBERS = 100_000_000  # in their observations, which they hold all the while


class Start(BaseModel):
    """What the demonstrations found. With the state, it is all that the rest of a start needs."""

    settings: str  # those that it holds for
    exploration: tuple[float, ...]  # for each part of an action
    too_much: float | None  # the lowest level of it that failed
    scales: list[float]  # of what the controllers do
    action_mean: list[float]
    action_variance: list[float]
    demonstrators: list[int]
    triers: list[int] = []  # the few that have shown their usual episodes. Logs give none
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


class Survey:
    """Asks clients for the tasks of a start, through the run's privacy, and counts their steps.

    Attributes:
        groups: All clients that train, in the order in which they are asked.
    """

    def __init__(self, coordinator: Coordinator) -> None:
        self.config = coordinator.config
        self.send = coordinator.send
        self.aggregation = coordinator.aggregation
        self.groups = self.aggregation.groups_for_a_start(self.send)
        self.steps = 0

    def found(self, state: State) -> tuple[State, Start]:
        """Return `state` with the statistics of the controllers' steps, and all else of them."""
        start = self.config.federation.start
        if "parts" in state.spaces.action:
            raise BadInput(
                f"federation.start = '{start}' does not work with {state.spaces.action['kind']} "
                "actions. The policy can still start at random, and be compared with the "
                "controller."
            )
        return self._logged(state) if start == "logs" else self._demonstrated(state)

    def trial(self, state: State, clients: Sequence[int], **fields: Any) -> list[Report]:
        """Return the reports on a trial, or none if any client failed in it."""
        with suppress(RunFailed):  # under secure aggregation, that leaves no sum
            results = self._ask(Trial, state, clients, **fields)
            return results.reports if len(results.clients) == len(clients) else []
        return []

    def _demonstrated(self, state: State) -> tuple[State, Start]:
        """Choose the exploration, and have the controllers demonstrate with it."""
        usual = self._without_noise(state)
        scales = self._scales_in(usual.reports)

        def passes(noise: np.ndarray) -> bool:
            reports = self.trial(state, usual.clients, exploration=tuple(noise.tolist()))
            return bool(reports) and went_well(reports, len(usual.clients))

        exploration = self._by_hand(scales) or searched(self.config, state.spaces, scales, passes)
        shown = usual
        if not state.spaces.correction:
            clients = first_clients(self.groups, _most_clients(state, self.config.ppo.steps))
            noise = tuple(exploration.noise.tolist())
            shown = self._ask(Demonstrate, state, clients, exploration=noise)
            require_quorum(self.config, shown.clients, left_out(shown.failures))
        state, start = self._begun(state, shown.reports, scales, exploration, shown.clients)
        start.triers = usual.clients
        return replace(state, env_steps=self.steps), start

    def _without_noise(self, state: State) -> Results:
        """Return the results of the first few clients whose controllers can drive."""
        unasked = self.groups
        while clients := first_clients(unasked, AT_A_TIME):
            results = self._ask(Demonstrate, state, clients, exploration=no_noise(state))
            if results.reports:
                return results
            unasked = _without(unasked, clients)
        problem = BadInput if self.config.population.env else RunFailed  # or sites are away
        raise problem(f"The controller fails on every client tried: {results.failures[0].cause}")

    def _logged(self, state: State) -> tuple[State, Start]:
        """Have the clients read their logs. Nothing can be tried, so those set the exploration."""
        config = self.config
        unasked = self.groups
        shown: list[Report] = []
        readers: list[int] = []
        gone = []
        while asked := first_clients(
            unasked, _most_clients(state, config.logs.steps) - len(readers)
        ):
            results = self._ask(ReadLog, state, asked, exploration=no_noise(state))
            with_logs = [report for report in results.reports if report.steps]
            shown += with_logs
            readers += [client for each in with_logs for client in each.summed or [each.client]]
            gone += left_out(results.failures)
            unasked = _without(unasked, asked)
        if not (shown or gone):
            raise BadInput("This run starts from logs, and no client that trains has one.")
        require_quorum(config, readers, gone)
        scales = self._scales_in(shown)
        exploration = self._by_hand(scales) or Exploration(after_logs(config, state.spaces, scales))
        state, start = self._begun(state, shown, scales, exploration, readers)
        start.logged_steps = sum(report.steps for report in shown)
        return state, start

    def _ask(
        self, kind: type[StartTask], state: State, clients: Sequence[int], **fields: Any
    ) -> Results:
        tasks = plan_to_act(kind, state, sorted(clients), pinned=True, **fields)
        results = self.aggregation.exchange(self.send, tasks)
        self.steps += sum(map(tasks[0].steps_taken, results.reports))
        return results

    def _by_hand(self, scales: np.ndarray) -> Exploration | None:
        noise = self.config.safety.start_noise
        return Exploration(np.full_like(scales, noise)) if noise else None

    def _scales_in(self, reports: Sequence[Report]) -> np.ndarray:
        """Return the geometric mean of the clients' own scales."""
        logarithms = [report.log_scales for report in reports if report.log_scales]
        return np.exp(aggregated(self.config.federation, logarithms).mean)

    def _begun(
        self,
        state: State,
        shown: Sequence[Report],
        scales: np.ndarray,
        exploration: Exploration,
        demonstrators: list[int],
    ) -> tuple[State, Start]:
        """Return the state from which any imitation of the `shown` steps begins."""
        config = self.config
        name_glitches(self.send, shown)
        noise, too_much = exploration
        actions = aggregated(config.federation, [each.actions for each in shown if each.actions])
        start = Start(
            settings=settings_of(config),
            exploration=noise.tolist(),
            too_much=None if too_much is None else too_much.max(),
            scales=scales.tolist(),
            action_mean=actions.mean.tolist(),
            action_variance=np.maximum(actions.variance, noise**2).tolist(),
            demonstrators=demonstrators,
        )
        sound = bounded(state.statistics, [each.statistics for each in shown if each.statistics])
        statistics = merged(config.federation, state.statistics, [s.statistics for s in sound])
        value = median(report.metrics["mean_value"] for report in shown)
        imitation = start.learner(config, state.spaces)
        return replace(
            state,
            spaces=replace(state.spaces, masked=any(LEGAL_ACTIONS in r.metrics for r in shown)),
            weights=imitation.without_preferences(state.weights, statistics, value),
            statistics=statistics,
        ), start


def _without(groups: Groups, clients: Sequence[int]) -> Groups:
    return [group for group in groups if group[0] not in clients]


def no_noise(state: State) -> tuple[float, ...]:
    actions = state.spaces.actions
    return (0.0,) * (len(actions.choices) or actions.outputs)


def _most_clients(state: State, steps: int) -> int:
    fitting_in_memory = MOST_NUMBERS // (steps * state.spaces.step_size)
    return min(MOST_CLIENTS, max(AT_A_TIME, fitting_in_memory))


def settings_of(config: Config) -> str:
    """Return the settings that a start depends on, as text."""
    table = to_table(with_values(config, {"federation.rounds": 1, "federation.quorum": 0.0}))
    sections = ("seed", "population", "federation", "ppo", "sac", "logs", "network", "safety")
    return json.dumps([table[name] for name in sections], sort_keys=True, default=str)


def require_quorum(config: Config, left: Sequence[object], gone: Sequence[Record]) -> None:
    """Raise RunFailed if too few of the clients that were to be imitated are `left`."""
    if len(left) < (needed := quorum(config, len(left) + len(gone))):
        raise RunFailed(
            f"The start from the {config.federation.start} has {len(left)} clients left, and "
            f"federation.quorum needs {needed}. Left out: client {gone[-1]['client']}, "
            f"{gone[-1]['cause']}"
        )
