"""Clients with a map each. Its file is hashed for a study, and travels to a cluster."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fedrac.config import Config, Population
from fedrac.envs.driving import cache, maps
from fedrac.population.clients import MAP, Params

DRIVING = "fedrac.envs.driving:Driving"


def has_folder_of_maps(population: Population) -> bool:
    """Return whether the clients come from a folder of maps: the user's, or the fetched one."""
    named = population.table or MAP in population.kwargs | population.vary
    return bool(population.maps) or (population.env == DRIVING and not named)


def listed_maps(population: Population) -> list[str]:
    return list(map(str, maps.find_maps(Path(population.maps) if population.maps else None)))


def check_maps(config: Config, clients: Sequence[Params]) -> None:
    """Refuse a map that is damaged or past a limit, before any worker starts."""
    if config.population.env == DRIVING:
        for path in map_files(config, clients):
            cache.checked_key(Path(path))


def map_files(config: Config, clients: Sequence[Params]) -> list[str]:
    paths = (params.get(MAP) for params in (config.population.kwargs, *clients))
    return [p for p in dict.fromkeys(p for p in paths if isinstance(p, str)) if Path(p).is_file()]


def moved_params(params: Params, move: Callable[[Any], Any]) -> Params:
    return params | ({MAP: move(params[MAP])} if MAP in params else {})


def moved_arguments(population: Population, move: Callable[[Any], Any]) -> dict[str, Any]:
    """Return the dotted settings that name maps, with `move` applied to each path."""
    vary = dict(population.vary)
    if MAP in vary and (paths := vary[MAP].values):
        vary[MAP] = vary[MAP].model_copy(update={"values": list(map(move, paths))})
    return {"population.vary": vary, "population.kwargs": moved_params(population.kwargs, move)}
