"""The clients that are evaluated and never trained on."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from fedrac.config import Population
from fedrac.core.seeds import generator


def held_out(population: Population) -> frozenset[int]:
    """The same for every training seed. They are drawn at random, as a table may be sorted."""
    return _drawn(population.seed, population.clients or 0, population.holdout)


def count_trained(population: Population) -> int:
    return (population.clients or 0) - len(held_out(population))


def trainable(population: Population, clients: Iterable[int]) -> list[int]:
    apart = held_out(population)
    return [client for client in clients if client not in apart]


def with_substitutes(
    population: Population, chosen: Sequence[int], rng: np.random.Generator
) -> list[int]:
    """`chosen`, with a client drawn from the rest in the place of each that is held out."""
    kept = trainable(population, chosen)
    if len(kept) == len(chosen):
        return kept
    rest = trainable(population, np.setdiff1d(np.arange(population.clients or 0), kept).tolist())
    return kept + rng.permutation(rest)[: len(chosen) - len(kept)].tolist()


@lru_cache(maxsize=16)
def _drawn(seed: int, clients: int, share: float) -> frozenset[int]:
    if not share:
        return frozenset()
    count = min(max(1, round(share * clients)), clients - 1)
    return frozenset(generator(seed, "holdout").permutation(clients)[:count].tolist())
