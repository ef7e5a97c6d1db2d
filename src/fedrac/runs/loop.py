"""The round loop, from wherever a folder's run stands to its last round.

It records the run as it goes, so that a kill at any moment loses little and breaks nothing.
"""

import logging
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic, perf_counter
from typing import Self

from fedrac.checks.coordinator import episodes_repeat
from fedrac.compression.downlink import CompressedAggregation
from fedrac.config import Config
from fedrac.config.base import values_of, with_values
from fedrac.core.arrays import stored_version
from fedrac.core.errors import Stop
from fedrac.core.terminal import progress_display, score
from fedrac.evaluation.scorer import Scorer, scorer_for
from fedrac.federation.server.availability import availability_of, with_newcomers
from fedrac.federation.server.coordinator import Coordinator
from fedrac.federation.server.dispatch import Dispatcher
from fedrac.federation.server.records import Record
from fedrac.federation.state import State
from fedrac.federation.tasks import Backend
from fedrac.population.clients import Params
from fedrac.privacy.protection import aggregation_for
from fedrac.privacy.state import PrivacyState, forget_sums
from fedrac.runs.beginning import first_state, settle_start, tried
from fedrac.runs.resolve import resolve
from fedrac.staleness.aggregation import TimedAggregation
from fedrac.staleness.clocks import Clock, RecordedClock, SimulatedClock
from fedrac.store.best import hand_over
from fedrac.store.folder import RunFolder
from fedrac.store.metrics import MetricsLog
from fedrac.store.provenance import record_stage
from fedrac.store.steps import StepCounts
from fedrac.store.warnings import Warnings

log = logging.getLogger("fedrac")

Callback = Callable[[Record], object]

MOST_SECONDS_UNSAVED = 4.0  # with the round in progress, a kill then costs under ten
SAVING_SHARE = 0.01  # a small state is saved sooner, for this share of the time


def coordinator_for(
    config: Config,
    clients: Sequence[Params],
    backend: Backend,
    privacy_state: PrivacyState | None = None,
) -> Coordinator:
    """Return a coordinator with any compression, staleness or privacy.

    The last keeps its accounts in `privacy_state`.
    """
    aggregation = (
        CompressedAggregation(config)
        if config.federation.compresses
        else aggregation_for(config, privacy_state, availability_of(backend))
    )
    if config.federation.staleness or config.population.speeds:
        aggregation = TimedAggregation(config, aggregation, _clock_for(config, backend))
    return Coordinator(config, Dispatcher(config, clients, backend), aggregation)


def _clock_for(config: Config, backend: Backend) -> Clock:
    if config.federation.schedule_from:
        return RecordedClock(config)
    return getattr(backend, "clock", SimulatedClock(config))


class Journal:
    """Appends each round's metrics, and saves a checkpoint whenever one is due."""

    def __init__(
        self, folder: RunFolder, config: Config, state: State, warnings: Warnings, steps: StepCounts
    ) -> None:
        self.folder = folder
        self._steps = steps
        self.config = config
        self.state = state
        self._warnings = warnings
        if state.round < max(1, config.federation.rounds):
            record_stage(folder.path, state.round + 1)
        self._log = MetricsLog(folder.path, state.round, folder.is_private)
        self._saved_round = -1
        self.save()

    def add(self, state: State, record: Record) -> None:
        self._log.append(record)
        self.state = state  # only now: a checkpoint is never ahead of the metrics
        # Clients keep only two versions of their state, so the checkpoint must not fall behind.
        if state.state_versions or monotonic() >= self._due:
            self.save()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            self.save()
            self._steps.save()
        except OSError:
            if error_type is None:  # else it would hide the error that stopped the run
                raise
        finally:
            self._log.close()

    def save(self) -> None:
        self._warnings.save(self.folder)
        if self._saved_round == self.state.round:
            return
        started = monotonic()
        self._log.sync()
        self.folder.write_state(self.config, self.state)
        self._steps.save()
        forget_sums(self.folder.path, self.state.round)
        self._saved_round = self.state.round
        self._due = monotonic() + min(MOST_SECONDS_UNSAVED, (monotonic() - started) / SAVING_SHARE)


def run_rounds(
    coordinator: Coordinator,
    folder: RunFolder,
    state: State | None,
    callback: Callback | None,
    progress: bool,
    warnings: Warnings,
) -> State:
    """Run the remaining rounds, and return the last state.

    However the run ends, its folder is left with the best policy as its policy.

    Args:
        coordinator: Runs each round.
        folder: Gets the checkpoints, the metrics and the scores.
        state: The folder's checkpoint, or None for a run that has none yet.
        callback: Gets each round's metrics.
        progress: Whether to show progress on standard error.
        warnings: Those of this run, which are stored with each checkpoint.
    """
    deadline = monotonic() + 60 * (coordinator.config.evaluation.max_minutes or math.inf)
    if coordinator.config.sites.start_is_open:
        settle_start(coordinator, folder)
    config = coordinator.config
    if state is None:
        state = _begin(coordinator, folder, progress)
    elif config.starts_from == "logs" and not state.round:  # it may have had no rounds before
        state = tried(coordinator.send, state)
    coordinator.availability.publish(state := with_newcomers(coordinator.config, state))
    will_score = config.evaluation.every and config.federation.rounds
    repeats = episodes_repeat(coordinator.send, state) if will_score else None
    scorer = scorer_for(coordinator, folder, repeats)
    journal = Journal(folder, config, state, warnings, StepCounts(folder, coordinator.send.steps))
    if stored_version(folder.start):  # the checkpoint has now taken its place
        folder.start.unlink()
    try:
        with journal:
            try:
                _loop(coordinator, journal, scorer, callback, progress, deadline)
            except Stop:
                journal.save()
                scorer.score_stop(journal.state)
                _keep_any_new_best(journal, scorer)
            journal.save()
            scorer.confirm_best()
    except BaseException:
        with suppress(OSError):  # it would hide the error that stopped the run
            hand_over(folder, config, journal.state)
        raise
    hand_over(folder, config, journal.state)
    return journal.state


def _loop(
    coordinator: Coordinator,
    journal: Journal,
    scorer: Scorer,
    callback: Callback | None,
    progress: bool,
    deadline: float,
) -> None:
    """Run rounds up to the last, or raise Stop if the callback does or `deadline` has passed."""
    state = journal.state
    total = coordinator.config.federation.rounds
    with progress_display("round", state.round, total, progress) as show:
        scorer.score_start(state)
        _keep_any_new_best(journal, scorer)  # the start, or one that a kill kept from being saved
        while state.round < total and not scorer.stops_early(state):
            if update_members(coordinator, journal.folder):
                state = with_newcomers(coordinator.config, state)
            started = perf_counter()
            state, record = coordinator.run_round(state)
            coordinator.availability.publish(state)
            record["seconds"] = perf_counter() - started
            record |= scorer.evaluate(state) if scorer.is_due(state) else {}
            journal.add(state, record)
            _keep_any_new_best(journal, scorer)
            show(state.round, _headline(record))
            if callback:
                journal.save()  # so that what it reads from the folder is this round's
                callback(record)
            if monotonic() >= deadline:
                raise Stop


def _keep_any_new_best(journal: Journal, scorer: Scorer) -> None:
    if scorer.has_new_best(journal.state):
        journal.save()  # so that the best policy is never ahead of the checkpoint
        scorer.keep_as_best(journal.state)


def _begin(coordinator: Coordinator, folder: RunFolder, progress: bool) -> State:
    """Return the state before round 1, once the environment and the controller have been tried."""
    config = coordinator.config
    update_members(coordinator, folder)
    if progress and config.imitates:
        print(
            f"Starting from the {config.starts_from}, before round 1", file=sys.stderr, flush=True
        )
    state = tried(coordinator.send, first_state(coordinator, folder.start))
    for warning in coordinator.aggregation.start_warnings(state):
        log.warning(warning)
    folder.remove_scores()
    return state


def _headline(record: Record) -> str:
    names = {"train_return": "return", "eval_return": "evaluation", "held_out_return": "held out"}
    return "  ".join(f"{names[k]} {score(record[k])}" for k in names if record.get(k) is not None)


def update_members(coordinator: Coordinator, folder: RunFolder) -> bool:
    """Tell `coordinator` who is away, and store any change of members. Whether there was one."""
    settings, coordinator.absent = coordinator.availability.membership()
    if values_of(coordinator.config, settings) == settings:
        return False
    changed = with_values(coordinator.config, settings)
    config, clients = resolve(changed, [{}] * settings["population.clients"])
    folder.write_config(config)  # first: the other files follow from it after any kill
    folder.write_clients(config, clients)
    coordinator.regroup(config, clients)
    return True
