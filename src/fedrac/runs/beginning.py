"""What comes before round 1: the choice of a start, the first state, and the trials of it."""

from dataclasses import replace
from pathlib import Path

from fedrac.checks.coordinator import probed
from fedrac.config import Config
from fedrac.config.base import with_values
from fedrac.config.checks import refusal
from fedrac.config.derived import starting_from_controller
from fedrac.config.sources import read_settings
from fedrac.core.errors import BadInput
from fedrac.evaluation.references import try_controller
from fedrac.federation.server.coordinator import Coordinator
from fedrac.federation.server.dispatch import Dispatcher
from fedrac.federation.server.initial import initial_state
from fedrac.federation.state import EVERY_CLIENT, State
from fedrac.imitation.coordinator import imitated
from fedrac.learners.transfer import transferred
from fedrac.runs.resolve import resolve
from fedrac.store.best import starting_checkpoint
from fedrac.store.folder import RunFolder


def settle_start(coordinator: Coordinator, folder: RunFolder) -> None:
    """Let a served run start from the controller if all its sites name one, or else at random."""
    config = with_values(coordinator.config, {"sites.start_is_open": False})
    if coordinator.availability.all_name_controllers():
        config, _ = resolve(starting_from_controller(config), list(coordinator.clients))
    folder.write_config(config)
    coordinator.regroup(config, coordinator.clients)
    coordinator.availability.change_terms(config)


def first_state(coordinator: Coordinator, start_file: Path | None = None) -> State:
    """Return the state before round 1: random, imitated, or that of `start_from`.

    Args:
        coordinator: Reaches the clients.
        start_file: Where a start from the controller is saved as it goes, if anywhere.
    """
    config = coordinator.config
    send = coordinator.send
    if config.start_from:
        return _state_from(coordinator, config.start_from)
    if config.imitates:
        return imitated(coordinator, lambda: initial_state(send), start_file)
    return coordinator.aggregation.calibrate(send, probed(send, initial_state(send)))


def tried(send: Dispatcher, state: State) -> State:
    """Return `state` once the controller has been tried. A run without rounds takes no step.

    After a start at the controller the environment is probed only now, to meet no random policy.
    """
    if not send.config.federation.rounds:
        return state
    if send.config.imitates:
        state = probed(send, state)
    if send.config.starts_from != "controller":  # which has shown that it drives
        try_controller(send, state)
    return state


def _state_from(coordinator: Coordinator, start_from: str) -> State:
    """Return a first state with the networks and the statistics of an earlier run."""
    config = coordinator.config
    checkpoint = starting_checkpoint(start_from)
    if not checkpoint.is_file():
        raise BadInput(f"start_from takes a run's folder, which {start_from} is not.")
    trained = RunFolder(checkpoint.parent).read_state(config, checkpoint)
    _refuse_a_dropped_shield(config, RunFolder(checkpoint.parent))
    if not trained.has_one_policy:
        raise BadInput(
            f"start_from: {start_from} ran in mode 'alone' or with private parts, "
            "so it has no one policy."
        )
    fresh = initial_state(coordinator.send)
    if trained.spaces != fresh.spaces:
        difference = trained.spaces.contrast(fresh.spaces)
        is_pixelwise = fresh.spaces.images and not trained.spaces.images
        cure = " If it took pixels as readings, set network.images = false." if is_pixelwise else ""
        raise BadInput(f"start_from: {start_from} does not fit, because {difference}.{cure}")
    weights = trained.weights | {"actor": trained.actor_of(EVERY_CLIENT)}
    weights = transferred(config, weights, trained.spaces, fresh.spaces)
    begun = replace(
        fresh,
        spaces=replace(fresh.spaces, masked=trained.spaces.masked and config.uses_masks),
        weights=weights,
        statistics=trained.statistics,
    )
    return probed(coordinator.send, begun).as_imitation(trained.current_imitation)


def _refuse_a_dropped_shield(config: Config, source: RunFolder) -> None:
    """Raise BadInput if a policy would leave the guard or the site's bound that it learned in."""
    if "missing-guard" in config.population.allow or not source.config.is_file():
        return
    stored = read_settings(source.config)
    for section, name in (("safety", "guard"), ("site", "max_correction")):
        had = stored.get(section, {}).get(name)
        if had and not getattr(getattr(config, section), name):
            raise refusal(
                "missing-guard",
                f"start_from: {source.path} was trained under {section}.{name} = {had!r:.200}, "
                "and has learned nothing beyond it. Set that here too.",
            )
