"""The round loop, from wherever a folder's run stands to its last round."""

import logging
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from time import perf_counter

from fedrac.config import Config
from fedrac.core.errors import BadInput
from fedrac.core.progress import progress_display, score
from fedrac.federation.server.attendance import fitted
from fedrac.federation.server.coordinator import Coordinator
from fedrac.federation.server.initial import initial_state
from fedrac.federation.server.pitfalls import point_out_pitfalls
from fedrac.federation.server.records import Record
from fedrac.federation.server.references import try_controller
from fedrac.federation.server.start import from_controller
from fedrac.federation.state import State
from fedrac.learners.transfer import transferred
from fedrac.runs.fleet import call_roll
from fedrac.runs.scorer import scorer_for
from fedrac.store.folder import RunFolder
from fedrac.store.journal import Journal

log = logging.getLogger("fedrac")

Callback = Callable[[Record], object]


def run_rounds(
    coordinator: Coordinator,
    folder: RunFolder,
    state: State | None,
    callback: Callback | None,
    progress: bool,
) -> State:
    """The last state. `state` is None for a run that has no checkpoint yet."""
    config, total = coordinator.config, coordinator.config.federation.rounds
    if state is None:
        call_roll(coordinator, folder)
        if progress and config.federation.start == "controller" and not config.start_from:
            print("Imitating the controller, before round 1", file=sys.stderr, flush=True)
        point_out_pitfalls(coordinator.send, state := first_state(coordinator))
        try_controller(coordinator.send, state)
        for doubt in coordinator.mode.doubts(state):
            log.warning(doubt)
        folder.remove_scores()
    coordinator.attendance.publish(state := fitted(coordinator.config, state))
    scorer, advised = scorer_for(coordinator, folder), set[str]()
    with (
        Journal(folder, config, state) as journal,
        progress_display("round", state.round, total, progress) as show,
    ):
        if scorer.has_new_best(state):  # the run was killed as it saved this one
            scorer.keep_as_best(state)
        while state.round < total and not scorer.stops_early(state):
            if call_roll(coordinator, folder):
                state = fitted(coordinator.config, state)
            started = perf_counter()
            state, record = coordinator.run_round(state)
            coordinator.attendance.publish(state)
            record["seconds"] = perf_counter() - started
            record |= scorer.evaluate(state) if scorer.is_due(state) else {}
            journal.add(state, record)
            if scorer.has_new_best(state):
                journal.save()  # so that the best policy is never ahead of the checkpoint
                scorer.keep_as_best(state)
            for advice in sorted(advice_on(config, record) - advised):
                advised.add(advice)
                log.warning(advice)
            show(state.round, _headline(record))
            if callback:
                journal.save()  # so that what it reads from the folder is this round's
                callback(record)
    scorer.confirm_best()
    return state


def first_state(coordinator: Coordinator) -> State:
    config = coordinator.config
    imitates = config.federation.start == "controller"
    if not config.start_from:
        begin = from_controller if imitates else coordinator.mode.calibrated
        return begin(coordinator.send, initial_state(coordinator.send))
    if not Path(config.start_from).is_dir():
        raise BadInput(f"start_from takes a run's folder, which {config.start_from} is not.")
    trained = RunFolder(Path(config.start_from)).read_state(config)
    if not trained.has_one_policy:
        raise BadInput(
            f"start_from: {config.start_from} ran in mode 'alone', so it has no one policy."
        )
    fresh = initial_state(coordinator.send)
    if trained.spaces != fresh.spaces:
        difference = trained.spaces.contrast(fresh.spaces)
        raise BadInput(f"start_from: {config.start_from} does not fit, because {difference}.")
    weights = transferred(config, trained.weights, trained.spaces, fresh.spaces)
    if trained.imitation and not imitates:
        log.warning(
            f"{config.start_from} began from a controller, and the usual steps are too long for "
            'its small exploration. Set federation.start = "controller" to go on as it did.'
        )
    imitation = trained.imitation if imitates else None
    return replace(fresh, weights=weights, statistics=trained.statistics, imitation=imitation)


def _headline(record: Record) -> str:
    names = {"train_return": "return", "eval_return": "evaluation", "held_out_return": "held out"}
    return "  ".join(f"{names[k]} {score(record[k])}" for k in names if record.get(k) is not None)


def advice_on(config: Config, record: Record) -> set[str]:
    advice = set()
    if record["unfinished"] and not config.population.keep_alive:
        served = config.population.env is None  # the sites choose their own
        cure = (
            "Join with --keep-alive, if not yet" if served else "Set population.keep_alive = true"
        )
        advice.add(
            f"An episode outlasts a whole rollout of {config.ppo.steps} steps, so its later states "
            f"are never trained on. {cure}, or raise ppo.steps."
        )
    if record.get("eval_cut"):
        advice.add(
            f"Evaluation cuts episodes off at evaluation.max_steps = {config.evaluation.max_steps}."
        )
    return advice
