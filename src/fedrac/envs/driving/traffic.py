"""Where the cars start and which way they go."""

import functools
import random
from typing import NamedTuple

from fedrac.envs.driving.network import RoadNetwork

METRES_PER_CAR = 20.0  # of road, at the start


class Trip(NamedTuple):
    route: list[str]
    start: float  # metres along the route's first edge


@functools.lru_cache(maxsize=256)
def starting_places(network: RoadNetwork) -> list[tuple[str, float]]:
    """Edges and positions on them, far enough apart for a standing car each."""
    return [
        (edge, (place + 0.5) * METRES_PER_CAR)
        for edge, length in network.lengths.items()
        for place in range(int(length // METRES_PER_CAR))
    ]


def draw_trips(network: RoadNetwork, cars: int, metres: float, seed: int) -> list[Trip]:
    """Return a starting place for each car, and a random route of `metres` or more."""
    rng = random.Random(seed)  # for single draws, many times quicker than NumPy's
    return [
        Trip(_wander(network, edge, start + metres, rng), start)
        for edge, start in rng.sample(starting_places(network), cars)
    ]


def _wander(network: RoadNetwork, edge: str, metres: float, rng: random.Random) -> list[str]:
    route = [edge]
    covered = network.lengths[edge]
    while covered < metres:
        edge = rng.choice(network.turns[edge])
        route.append(edge)
        covered += network.lengths[edge]
    return route
