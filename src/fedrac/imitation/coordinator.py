"""The coordinator's half of a start from the controller or its logs: see docs/controllers.md."""

import logging
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.config.base import with_values
from fedrac.config.federation import Federation
from fedrac.core.documents import checked
from fedrac.federation.outcomes import Report
from fedrac.federation.server.aggregation import Aggregation, first_clients
from fedrac.federation.server.coordinator import Coordinator
from fedrac.federation.server.dispatch import Results, Send
from fedrac.federation.start_tasks import Imitate
from fedrac.federation.state import Imitation, State
from fedrac.federation.tasks import Task
from fedrac.imitation import learner
from fedrac.imitation.exploration import after_logs, mean_of, went_well
from fedrac.imitation.survey import (
    AT_A_TIME,
    Start,
    Survey,
    no_noise,
    require_quorum,
    settings_of,
)
from fedrac.learners.protocol import Exchange
from fedrac.store.checkpoint import load_checkpoint, load_notes, save_checkpoint

log = logging.getLogger("fedrac")

MOST_ERROR = 0.1  # of a good imitation
CHOICES_SCALE = 0.1  # a fitted choice is about as touchy as an action with this much noise
SECONDS_BETWEEN_SAVES = 2.0


def imitated(coordinator: Coordinator, begin: Callable[[], State], file: Path | None) -> State:
    """Return a state whose policy acts as the controllers do, with the statistics that it needs.

    Args:
        coordinator: Reaches the clients, under the run's privacy.
        begin: Returns a state with random networks. It is not called if a start goes on.
        file: Where the start is saved as it goes, and from which a killed one goes on.
    """
    config = coordinator.config
    survey = Survey(coordinator)
    state, start = _stored(config, file) or survey.found(begin())
    error = 0.0
    if not state.spaces.correction:  # which begins as the controller itself
        state, error = _fitted(survey, state, start, file)
    if start.logged_steps and not config.safety.start_noise:
        noise = after_logs(config, state.spaces, np.array(start.scales), error)
        start.exploration = tuple(noise.tolist())
    actor = start.learner(config, state.spaces).in_own_units(state.weights["actor"])
    state = replace(state, weights=state.weights | {"actor": actor})
    return _judged(survey, state, start, error)


def _fitted(survey: Survey, state: State, start: Start, file: Path | None) -> tuple[State, float]:
    """Run the imitation's remaining rounds. Return the state before round 1, and the error."""
    send = survey.send
    federation = Federation(
        learner=send.config.federation.learner,
        aggregator=send.config.federation.aggregator,
        trim=send.config.federation.trim,
        exchanges=1,
        selection="uniform",
        server_optimizer="adam",
        server_learning_rate=learner.RATE,
        quorum=0,  # that of the whole start is checked here
    )
    config = with_values(send.config, {"federation": federation, "diagnostics.every": 0})
    coordinator = Coordinator(config, send, _InRotation(survey, start), start.learner)
    steps = state.env_steps  # the rounds below take none
    due = monotonic()
    while state.round < learner.EXCHANGES:
        if file and monotonic() >= due:
            notes = start.model_dump(mode="json")
            save_checkpoint(replace(state, env_steps=steps), file, private=True, notes=notes)
            due = monotonic() + SECONDS_BETWEEN_SAVES
        state, record = coordinator.run_round(state)
        start.gone += record["left_out"]
        require_quorum(send.config, start.clients, start.gone)
    state = replace(state, round=0, env_steps=steps)
    state = replace(state, optimizer={}, memory={}, state_versions={})
    return state, record["imitation_error"]


class _InRotation(Aggregation):
    """Asks a few of the demonstrators at a time, each to learn from its demonstration."""

    fewest = 0

    def __init__(self, survey: Survey, start: Start) -> None:
        self._survey = survey
        self._start = start
        self.leaves_out_odd = survey.aggregation.leaves_out_odd

    def select(
        self, config: Config, state: State, proposed: list[int], absent: Collection[int]
    ) -> list[int]:
        """Return the next few clients, or all of them for the last exchange."""
        left = set(self._start.clients)
        if state.round + 1 == learner.EXCHANGES:
            return sorted(left)
        groups = deque(group for group in self._survey.groups if left.issuperset(group))
        groups.rotate(-state.round * max(1, AT_A_TIME * len(groups) // len(left)))
        return sorted(first_clients(groups, AT_A_TIME))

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
        return self._survey.aggregation.exchange(send, [imitate(task) for task in tasks])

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


def _judged(survey: Survey, state: State, start: Start, error: float) -> State:
    """Return `state` with how good its start is. An imitation drives where the controller did."""
    steps_before = survey.steps
    correction = state.spaces.correction
    is_tried = bool(start.triers) and not correction
    trial: dict[str, Any] = {"player": "policy", "exploration": no_noise(state)}
    driven = survey.trial(state, start.triers, **trial) if is_tried else []
    is_worse = is_tried and not (driven and went_well(driven, len(start.triers)))
    has_choices = bool(state.spaces.actions.choices)
    imitation = Imitation(
        exploration=float(f"{max(start.exploration):.2g}"),
        scale=CHOICES_SCALE if has_choices else _step_scale(start, correction),
        error=error,
        own_return=mean_of(driven, "tried_return") if driven else None,
        controller_return=mean_of(driven, "usual_return") if driven else None,
        is_poor=is_worse or error > MOST_ERROR,
        has_choices=has_choices,
        logged_steps=start.logged_steps,
        too_much=start.too_much,
        is_exact=bool(correction),
    )
    if imitation.is_poor:
        log.warning(imitation.in_words())
    steps = state.env_steps + survey.steps - steps_before
    return replace(state, env_steps=steps).as_imitation(imitation)


def _step_scale(start: Start, correction: float | None) -> float:
    """Return the least noise as a share of what the actor's output spans."""
    spans = correction or np.maximum(1, np.sqrt(start.action_variance))
    return min(1.0, float(np.min(np.array(start.exploration) / spans)))


def _stored(config: Config, file: Path | None) -> tuple[State, Start] | None:
    """Return the start that was under way, unless the settings have changed since."""
    if not (file and file.is_file()):
        return None
    notes = load_notes(file)
    if not (isinstance(notes, dict) and notes.get("settings") == settings_of(config)):
        return None
    return load_checkpoint(file), checked(file, notes, Start)
