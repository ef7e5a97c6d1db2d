"""What each client is called."""

from collections import Counter
from collections.abc import Sequence

from fedrac.config import Population
from fedrac.core.errors import BadInput, nearest
from fedrac.population.params import MAP, Params, shown


def client_name(population: Population, client: int, params: Params) -> str:
    """From `population.name_column` or `names`, or else its number, with any map's name."""
    if population.name_column in params:
        return str(params[population.name_column])
    if name := listed_name(population, client):
        return name
    return f"client {client}" + (f" ({shown(MAP, params[MAP])})" if MAP in params else "")


def listed_name(population: Population, client: int) -> str:
    return population.names[client] if 0 <= client < len(population.names) else ""


def check_names(population: Population, clients: Sequence[Params]) -> None:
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
