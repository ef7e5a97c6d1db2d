"""The coordinator's half of a start from the controller or its logs: see docs/controllers.md."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from time import monotonic

import numpy as np

from fedrac.config import Config
from fedrac.config.base import with_values
from fedrac.config.federation import Federation
from fedrac.core.documents import checked
from fedrac.federation.outcomes import Report
from fedrac.federation.server.aggregation import Aggregation
from fedrac.federation.server.coordinator import Coordinator
from fedrac.federation.server.dispatch import Dispatcher, Results, Send, results_of
from fedrac.federation.state import Imitation, State
from fedrac.federation.tasks import Imitate, Task
from fedrac.imitation import learner
from fedrac.imitation.demonstrations import (
    AT_A_TIME,
    Demonstrator,
    Earnings,
    earnings_in,
    earns_less,
)
from fedrac.imitation.survey import (
    Start,
    as_noisy_as_its_error,
    require_quorum,
    settings_of,
    surveyed,
)
from fedrac.learners.protocol import Exchange
from fedrac.store.checkpoint import load_checkpoint, load_notes, save_checkpoint

log = logging.getLogger("fedrac")

MOST_ERROR = 0.1  # of a good imitation
CHOICES_SCALE = 0.1  # a fitted choice is about as touchy as an action with this much noise
SECONDS_BETWEEN_SAVES = 2.0


def imitated(send: Dispatcher, begin: Callable[[], State], file: Path | None) -> State:
    """Return a state whose networks imitate the controllers, with the statistics that they need.

    Args:
        send: Gets tasks to the clients.
        begin: Returns a state with random networks. It is not called if a start goes on.
        file: Where the start is saved as it goes, and from which a killed one goes on.
    """
    state, start = _stored(send.config, file) or surveyed(send, begin())
    state, error = _fitted(send, state, start, file)
    if start.logged_steps and not state.spaces.actions.choices:
        start = as_noisy_as_its_error(send.config, start, error)
    actor = start.learner(send.config, state.spaces).in_own_units(state.weights["actor"])
    state = replace(state, weights=state.weights | {"actor": actor})
    return _judged(send, state, start, error)


def _fitted(send: Dispatcher, state: State, start: Start, file: Path | None) -> tuple[State, float]:
    """Run the imitation's remaining rounds. Return the state before round 1, and the error."""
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
    coordinator = Coordinator(config, send, _InRotation(start), start.learner)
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
    """Return `state` with how good the imitation is. It drives wherever the controller did."""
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
        logged_steps=start.logged_steps,
    )
    if imitation.is_poor:
        log.warning(imitation.in_words())
    return replace(state, env_steps=state.env_steps + demonstrate.steps).as_imitation(imitation)


def _stored(config: Config, file: Path | None) -> tuple[State, Start] | None:
    """Return the start that was under way, unless the settings have changed since."""
    if not (file and file.is_file()):
        return None
    start = checked(file, load_notes(file), Start)
    return (load_checkpoint(file), start) if start.settings == settings_of(config) else None


def _mean_return(earnings: Earnings) -> float | None:
    returns = [metrics["return"] for metrics in earnings.values() if "return" in metrics]
    return fmean(returns) if returns else None
