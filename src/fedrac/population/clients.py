"""What sets one client apart: its arguments, its name, and whether it is held out or revoked."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fedrac.config import Population
from fedrac.core.errors import BadInput, nearest
from fedrac.core.seeds import generator
from fedrac.envs.driving.maps import map_name

Params = dict[str, Any]

MAP = "map"  # the one argument that is known to name a file


def shown(name: str, value: Any) -> str:
    """Return a client's parameter as short text."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return map_name(Path(value)) if name == MAP and isinstance(value, str) else str(value)


def show_params(params: Params) -> str:
    return ", ".join(f"{name}={shown(name, value)}" for name, value in params.items())


def client_name(population: Population, client: int, params: Params) -> str:
    """Return a client's name from `name_column` or `names`, or its number and any map's name."""
    if population.name_column in params:
        return str(params[population.name_column])
    if name := listed_name(population, client):
        return name
    return f"client {client}" + (f" ({shown(MAP, params[MAP])})" if MAP in params else "")


def listed_name(population: Population, client: int) -> str:
    return population.names[client] if 0 <= client < len(population.names) else ""


def check_names(population: Population, clients: Sequence[Params]) -> None:
    """Raise BadInput unless `population.name_column` gives each client a name of its own."""
    if not (column := population.name_column):
        return
    if column not in clients[0]:
        raise BadInput(
            f"population.name_column is '{column:.80}', but the clients have no such column. "
            f'{nearest(column, clients[0]) if clients[0] else ""} name_column = "" drops it.'
        )
    name, count = Counter(str(params[column]) for params in clients).most_common(1)[0]
    if count > 1:
        raise BadInput(
            f"{count} clients have the name '{name:.80}' in the column '{column:.80}'. "
            "Give each its own."
        )


def held_out(population: Population) -> frozenset[int]:
    """Return the clients that never train. They are the same for every training seed.

    They are drawn at random, as a table may be sorted. Clients that are added later all train.
    """
    return _drawn(population.seed, population.founders, population.holdout)


def count_trained(population: Population) -> int:
    return (population.clients or 0) - len(held_out(population).union(population.revoked))


def trainable(population: Population, clients: Iterable[int]) -> list[int]:
    apart = held_out(population).union(population.revoked)
    return [client for client in clients if client not in apart]


def with_substitutes(
    population: Population,
    chosen: Sequence[int],
    rng: np.random.Generator,
    absent: Collection[int] = (),
) -> list[int]:
    """Return `chosen`, with a client drawn from the rest for each that cannot train now.

    Absent ones are drawn only where there are no others.
    """
    kept = [client for client in trainable(population, chosen) if client not in absent]
    if len(kept) == len(chosen):
        return kept
    rest = trainable(population, np.setdiff1d(np.arange(population.clients or 0), kept).tolist())
    drawn = sorted(rng.permutation(rest).tolist(), key=lambda client: client in absent)
    return kept + drawn[: len(chosen) - len(kept)]


@lru_cache(maxsize=16)
def _drawn(seed: int, clients: int, share: float) -> frozenset[int]:
    if not share:
        return frozenset()
    count = min(max(1, round(share * clients)), clients - 1)
    return frozenset(generator(seed, "holdout").permutation(clients)[:count].tolist())
