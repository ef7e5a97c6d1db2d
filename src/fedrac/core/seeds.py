"""Every random number derives from (seed, purpose, round, client), so none needs storing."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def generator(
    seed: int, purpose: str, round_number: int = 0, client: int = 0
) -> np.random.Generator:
    """Return the random generator for one purpose, in one round, of one client."""
    return np.random.default_rng([zlib.crc32(purpose.encode()), round_number, client, seed])


def in_rollout(purpose: str, rollout_number: int) -> str:
    """Return a purpose of its own for each of a round's local rollouts."""
    return f"{purpose} {rollout_number}" if rollout_number else purpose


def reset_seed(seed: int, purpose: str, round_number: int, client: int) -> int:
    """Return a seed for `Env.reset`, small enough for simulators that take a C int."""
    return int(generator(seed, purpose, round_number, client).integers(2**31))


@contextmanager
def borrowed_global_generators(seed: int, purpose: str, *whose: int) -> Iterator[None]:
    """Seed `random` and `np.random` for a user's code, and then leave them as they were."""
    before = random.getstate(), np.random.get_state()
    own = int(generator(seed, f"global {purpose}", *whose).integers(2**31))
    random.seed(own)
    np.random.seed(own)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
