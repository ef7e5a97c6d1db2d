"""The settings and the clients of a run that has begun."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedrac.config import Config
from fedrac.config.derived import underived
from fedrac.config.sources import read_settings
from fedrac.config.tags import with_values
from fedrac.core.errors import BadInput
from fedrac.population.draw import draw_clients, table_rows
from fedrac.population.maps import has_folder_of_maps
from fedrac.population.params import MAP, Params
from fedrac.runs.resolve import resolve
from fedrac.store.clients import Fleet, origin_of
from fedrac.store.folder import RunFolder

log = logging.getLogger("fedrac")


def reopen(folder: RunFolder, overrides: Mapping[str, Any]) -> tuple[Config, list[Params]]:
    """The clients are the stored ones, unless a setting that draws them has changed."""
    stored = folder.read_config(overrides)
    if "action_masks" not in stored.population.model_fields_set:  # it began before there were any
        stored = with_values(stored, {"population.action_masks": False})
    config = underived(stored)
    if stored.analysis.horizon != stored.federation.rounds:  # more rounds keep the schedule
        config = with_values(config, {"analysis.horizon": stored.analysis.horizon})
    fleet = own_fleet(folder, overrides)
    return resolve(config, _clients(config, fleet, folder) if fleet else None)


def own_fleet(folder: RunFolder, overrides: Mapping[str, Any]) -> Fleet | None:
    """The clients that the run trained on, or None if there is no telling."""
    if folder.clients.is_file():
        return folder.read_clients()
    if "derived" in read_settings(folder.config):
        return None
    with suppress(BadInput):  # fedrac 0.1 stored no clients
        config = _own_config(folder, overrides)
        return Fleet(origin=origin_of(config.population), clients=_as_first_drawn(config, folder))
    return None


def _own_config(folder: RunFolder, overrides: Mapping[str, Any]) -> Config:
    """With the population as it was, but for an environment that has to be given anew."""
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
    population, origin = config.population, origin_of(config.population)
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
