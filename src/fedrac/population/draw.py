"""Each client's own keyword arguments: drawn, read from a table, or one for each map."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np

from fedrac.config import Config, Population
from fedrac.config.base import MAX_CLIENTS
from fedrac.config.population import Draw
from fedrac.core.errors import BadInput
from fedrac.core.seeds import generator
from fedrac.population.clients import MAP, Params
from fedrac.population.maps import has_folder_of_maps, listed_maps
from fedrac.population.table import read_table

DEFAULT_CLIENTS = 10
MAX_DRAWS = 10_000_000


def draw_clients(config: Config, rows: list[Params] | None = None) -> list[Params]:
    """Return each client's parameters. The training seed and added clients change no draws.

    `rows` are the table's, if it has been read already.
    """
    population = config.population
    lists = {key: draw.values for key, draw in population.vary.items() if draw.values}
    ranges = {key: draw for key, draw in population.vary.items() if not draw.values}
    if population.table and population.maps:
        raise BadInput("Give population.table or population.maps. A table can have a map column.")
    if population.table:
        rows = _counted(rows or table_rows(config), population, "rows in the table")
        _check_overlaps(rows[0], population)
    elif has_folder_of_maps(population):
        lists = {MAP: listed_maps(population)} | lists
        every: list[Params] = [{}] * _limited(_combinations(lists))
        rows = _counted(every, population, "combinations of a map and population.vary's values")
    else:
        default = _combinations(lists) if lists and not ranges else DEFAULT_CLIENTS
        rows = [{}] * _limited(population.clients or len(population.names) or default)
    if len(rows) * len(population.vary) > MAX_DRAWS:
        raise BadInput(f"Clients × varied arguments is past the limit of {MAX_DRAWS:,}.")
    columns = {key: _drawn(key, draw, population.seed, len(rows)) for key, draw in ranges.items()}
    return [
        row | dealt | {key: column[client] for key, column in columns.items()}
        for client, (row, dealt) in enumerate(zip(rows, _dealt(lists, len(rows)), strict=True))
    ]


def _drawn(key: str, draw: Draw, seed: int, clients: int) -> list[float]:
    if draw.evenly_spaced:
        low, high = draw.evenly_spaced
        return np.linspace(low, high, clients).tolist() if clients > 1 else [(low + high) / 2]
    rng = generator(seed, f"vary {key}")
    low, high = draw.uniform or draw.log_uniform or (0, 0)
    if draw.log_uniform:
        return np.exp(rng.uniform(math.log(low), math.log(high), clients)).tolist()
    return rng.uniform(low, high, clients).tolist()


def _dealt(lists: dict[str, list[Any]], clients: int) -> list[Params]:
    """Return every combination of values in turn or, for too few clients, each list in turn."""
    hands: Any = itertools.cycle(itertools.product(*lists.values()))
    if clients < _combinations(lists):
        hands = zip(*map(itertools.cycle, lists.values()), strict=True)
    return [dict(zip(lists, hand, strict=True)) for hand in itertools.islice(hands, clients)]


def _combinations(lists: dict[str, list[Any]]) -> int:
    return math.prod(map(len, lists.values()))


def _limited(clients: int) -> int:
    if clients > MAX_CLIENTS:
        count = f"{clients:,}" if clients < 1e15 else f"about 1e{math.log10(clients):.0f}"
        raise BadInput(
            f"The population has {count} clients. The limit is {MAX_CLIENTS:,}. "
            "Vary fewer values, or set population.clients."
        )
    return clients


def _counted(rows: list[Params], population: Population, what: str) -> list[Params]:
    if population.clients not in (None, len(rows)):
        raise BadInput(
            f"population.clients is {population.clients}, but there are {len(rows)} {what}. "
            "Leave population.clients out."
        )
    return rows


def table_rows(config: Config, by_looks: bool = False) -> list[Params]:
    """Return the arguments in each row of `population.table`."""
    from fedrac.population.signature import signature_of  # imports Gymnasium

    population = config.population
    signature = signature_of(config)
    name = population.name_column

    def annotation_of(column: str) -> Any:
        annotation = signature.annotation_of(column)
        return str if column == name and annotation is Any else annotation

    return read_table(
        Path(population.table or ""),
        [name, *signature.names] if name else signature.names,
        signature.takes_others,
        annotation_of,
        population.table_encoding,
        by_looks,
        population.allow,
    )


def _check_overlaps(row: Params, population: Population) -> None:
    if twice := sorted(row.keys() & (population.vary.keys() | population.kwargs.keys())):
        raise BadInput(
            f"'{twice[0]}' is both a column of {population.table} and in population.vary or "
            'kwargs. Keep one; population.table = "" drops the table.'
        )
