"""A user's own codec, and changes that are known beforehand."""

import numpy as np

import fedrac


class Halves(fedrac.Codec):
    def encode(self, vector, size):
        return vector.astype("<f2").tobytes()

    def decode(self, data, count):
        return np.frombuffer(data, "<f2")


class Creep(fedrac.Transform):
    """Every client moves every weight by the same random amounts, in every exchange."""

    def change(self, change):
        return np.random.default_rng(0).normal(0, 1e-3, change.size)
