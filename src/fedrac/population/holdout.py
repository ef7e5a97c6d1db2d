"""The clients that are evaluated and never trained on, and those that are left to train."""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

import numpy as np

from fedrac.config import Population
from fedrac.core.seeds import generator


def held_out(population: Population) -> frozenset[int]:
    """The same for every training seed. They are drawn at random, as a table may be sorted.

    Clients that are added later all train.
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
    """`chosen`, with a client drawn from the rest in the place of each that cannot train now.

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
