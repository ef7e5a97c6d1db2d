"""Small modules for `network.module`. The manual's own example is in flax.linen."""

import equinox as eqx
import jax
from flax import linen, nnx


class Nnx(nnx.Module):
    def __init__(self, inputs, rngs):
        self.layer = nnx.Linear(inputs, 8, rngs=rngs)

    def __call__(self, observation):
        return nnx.gelu(self.layer(observation))


class Equinox(eqx.Module):
    body: eqx.nn.MLP

    def __init__(self, inputs, key):
        self.body = eqx.nn.MLP(inputs, 8, 8, 1, jax.nn.tanh, key=key)

    def __call__(self, observation):
        return self.body(observation)


class WithStatistics(linen.Module):
    @linen.compact
    def __call__(self, observation):
        return linen.BatchNorm(use_running_average=True)(observation)
