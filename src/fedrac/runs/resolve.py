"""Settle the settings and the clients of a run: a new one, or one that has begun."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedrac.backends.text_arguments import with_text_arguments
from fedrac.config import Config
from fedrac.config.base import values_of, with_values
from fedrac.config.derived import (
    MOST_PER_ROUND,
    over_usual_defaults,
    underived,
    with_start_defaults,
)
from fedrac.config.sources import read_settings
from fedrac.core.arrays import stored_version
from fedrac.core.errors import BadInput
from fedrac.population.clients import MAP, Params, check_names, count_trained
from fedrac.population.draw import draw_clients, table_rows
from fedrac.population.maps import has_folder_of_maps
from fedrac.store.best import starting_checkpoint
from fedrac.store.checkpoint import load_checkpoint
from fedrac.store.folder import Fleet, RunFolder, origin_of
from fedrac.store.migrations import with_its_action_masks

DEFAULT_CLIENTS_PER_ROUND = 6
SAC_CLIENTS_PER_ROUND = 32  # where steps are dear, no machine should idle


log = logging.getLogger("fedrac")


def resolve(config: Config, clients: list[Params] | None = None) -> tuple[Config, list[Params]]:
    """Return the settings with all that follows from them, and the clients.

    Args:
        config: Whatever was derived in it before is derived again.
        clients: Those of a run that has begun. Without them, they are drawn.
    """
    is_copied = bool(config.derived) and not clients  # a new run, from another's config.toml
    config = with_text_arguments(underived(config), is_machine=bool(config.site.folder))
    if config.federation.start != "random" or (not clients and _continues_imitation(config)):
        config = with_start_defaults(over_usual_defaults(config) if is_copied else config)
    if config.needs_controller and config.population.env and not config.population.controller:
        raise BadInput(
            'A bounded correction, a guard and a limit of "controller" each need a controller. '
            "Name it as module:callable, with population.controller."
        )
    clients = clients or draw_clients(config)
    check_names(config.population, clients)
    if config.population.holdout and len(clients) < 2:
        raise BadInput("population.holdout needs two clients or more: one has to be trained on.")
    trained = count_trained(
        with_values(config.population, {"clients": len(clients), "revoked": []})
    )
    rules: dict[str, Any] = {
        "population.clients": len(clients),
        "federation.exchanges": config.exchanges,
        "federation.selection": config.selection,
        "ppo.critic_learning_rate": config.ppo.rate("critic", 1),
        "ppo.standardise_advantages": config.ppo.standardises,
    }
    if config.analysis.learner == "analysed" and config.analysis.schedule == "paper":
        rules["analysis.horizon"] = config.federation.rounds
    given = values_of(config, rules)
    derived = {key: value for key, value in rules.items() if key not in given}
    record = {}
    if most := _most_per_round(config, trained):
        derived["federation.clients_per_round"] = min(most, trained)
        record[MOST_PER_ROUND] = most
    return with_values(config, derived | {"derived": derived | record}), clients


def _continues_imitation(config: Config) -> bool:
    """Return whether `start_from` names a run that began at a controller."""
    if not config.start_from:
        return False
    checkpoint = starting_checkpoint(config.start_from)
    return bool(stored_version(checkpoint)) and load_checkpoint(checkpoint).imitation is not None


def _most_per_round(config: Config, clients: int) -> int | None:
    """Return the default size of a round, which shrinks to fit, or None if the user set one."""
    asked = config.federation.clients_per_round
    if asked is None:
        usual = SAC_CLIENTS_PER_ROUND if config.uses_sac else DEFAULT_CLIENTS_PER_ROUND
        return config.derived.get(MOST_PER_ROUND, usual)
    presets = Config(preset=config.preset).federation.clients_per_round
    if config.preset and asked == (presets or DEFAULT_CLIENTS_PER_ROUND):
        return asked
    if asked > clients:
        which = " that are not held out" if config.population.holdout else ""
        raise BadInput(
            f"federation.clients_per_round is {asked}, but there are only {clients} clients{which}."
        )
    return None


def reopen(folder: RunFolder, overrides: Mapping[str, Any]) -> tuple[Config, list[Params]]:
    """Return a stored run's settings and clients. Those are drawn anew only if `overrides` ask."""
    stored = with_its_action_masks(folder.read_config(overrides))
    config = underived(stored)
    if stored.analysis.horizon != stored.federation.rounds:  # more rounds keep the schedule
        config = with_values(config, {"analysis.horizon": stored.analysis.horizon})
    fleet = own_fleet(folder, overrides)
    return resolve(config, _clients(config, fleet, folder) if fleet else None)


def own_fleet(folder: RunFolder, overrides: Mapping[str, Any]) -> Fleet | None:
    """Return the clients that the run trained on, or None if there is no telling."""
    if folder.clients.is_file():
        return folder.read_clients()
    if "derived" in read_settings(folder.config):
        return None
    with suppress(BadInput):  # fedrac 0.1 stored no clients
        config = _own_config(folder, overrides)
        return Fleet(origin=origin_of(config.population), clients=_as_first_drawn(config, folder))
    return None


def _own_config(folder: RunFolder, overrides: Mapping[str, Any]) -> Config:
    """Return the settings with the population as it was, but for an environment given anew."""
    kept = (key for key in overrides if key == "population.env" or not key.startswith("population"))
    return folder.read_config({key: overrides[key] for key in kept})


def _as_first_drawn(config: Config, folder: RunFolder) -> list[Params]:
    if config.population.table:
        return draw_clients(config, table_rows(config, by_looks=True))
    if has_folder_of_maps(config.population):  # which may have gained or lost some since
        scored = (folder.read_evaluation() or {}).get("clients", [])
        if len(scored) == config.population.clients:
            return [client["params"] for client in scored]
    return draw_clients(config)


def _clients(config: Config, fleet: Fleet, folder: RunFolder) -> list[Params]:
    population = config.population
    origin = origin_of(config.population)
    if folder.is_own_table(config) and origin.table_sha256 != fleet.origin.table_sha256:
        log.warning(
            f"{population.table} has changed, but the run keeps the clients in {folder.clients}. "
            "For others, set population.table to a file outside the run's folder."
        )
        origin.table_sha256 = fleet.origin.table_sha256
    maps_moved = has_folder_of_maps(population) and not all(
        Path(str(params.get(MAP))).is_file() for params in fleet.clients
    )
    if (
        origin == fleet.origin
        and population.clients in (None, len(fleet.clients))
        and population.kwargs.keys().isdisjoint(fleet.clients[0])
        and not maps_moved
    ):
        return fleet.clients
    same_table = population.table and origin.table == fleet.origin.table
    return draw_clients(config, fleet.rows if same_table else None)
