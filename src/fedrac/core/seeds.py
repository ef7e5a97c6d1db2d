"""Every random number derives from (seed, purpose, round, client), so none needs storing."""

import zlib

import numpy as np


def generator(
    seed: int, purpose: str, round_number: int = 0, client: int = 0
) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(purpose.encode()), round_number, client, seed])


def reset_seed(seed: int, purpose: str, round_number: int, client: int) -> int:
    """A seed for `Env.reset`, small enough for simulators that take a C int."""
    return int(generator(seed, purpose, round_number, client).integers(2**31))
