"""A batch of action distributions. Every method gives one number a sample."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedrac.core.spaces.actions import option_grid
from fedrac.models.networks import Network
from fedrac.models.passes import batch_outputs

LOG_TWO_PI = float(np.log(2 * np.pi))
IMPOSSIBLE = -1e9  # an illegal or padding option's score: finite, so that 0 · log 0 is 0


class Gaussian(NamedTuple):
    mean: jax.Array  # [batch, dimensions]
    log_std: jax.Array  # [dimensions], or the mean's shape

    def log_prob(self, draws: jax.Array) -> jax.Array:
        z = (draws - self.mean) * jnp.exp(-self.log_std)
        return -(z**2 / 2 + self.log_std + LOG_TWO_PI / 2).sum(-1)

    def kl(self, new: "Gaussian") -> jax.Array:
        """KL(self ‖ new)."""
        spread = jnp.exp(2 * self.log_std) + (self.mean - new.mean) ** 2
        return (new.log_std - self.log_std + (spread * jnp.exp(-2 * new.log_std) - 1) / 2).sum(-1)

    def entropy(self) -> jax.Array:
        return (self.log_std + (LOG_TWO_PI + 1) / 2).sum(-1)


class Categorical(NamedTuple):
    log_probs: jax.Array  # [batch, choices, options]

    def log_prob(self, draws: jax.Array) -> jax.Array:
        chosen = draws[..., None] == jnp.arange(self.log_probs.shape[-1])
        return jnp.where(chosen, self.log_probs, 0).sum((-2, -1))

    def kl(self, new: "Categorical") -> jax.Array:
        return (jnp.exp(self.log_probs) * (self.log_probs - new.log_probs)).sum((-2, -1))

    def entropy(self) -> jax.Array:
        return -(jnp.exp(self.log_probs) * self.log_probs).sum((-2, -1))


Distribution = Gaussian | Categorical


def distribution(
    actor: Network, observations: jax.Array, choices: tuple[int, ...], masks: Any = None
) -> Distribution:
    """The actor's policy at normalised observations. `choices` is empty for a Box.

    An option that `masks` forbids has no probability, and its score gets no gradient.
    """
    outputs = batch_outputs(actor, observations)
    if not choices:
        return Gaussian(outputs, jnp.broadcast_to(actor.log_std, outputs.shape))
    if masks is not None:
        outputs = jnp.where(masks, outputs, IMPOSSIBLE)
    places, real = option_grid(choices)
    if real.all():  # a reshape's gradient is far cheaper than a gather's
        return Categorical(jax.nn.log_softmax(outputs.reshape(-1, *real.shape)))
    return Categorical(jax.nn.log_softmax(jnp.where(real, outputs[:, places], IMPOSSIBLE)))


@partial(jax.jit, static_argnums=3)
def divergences(
    one: Network,
    other: Network,
    observations: jax.Array,
    choices: tuple[int, ...],
    masks: Any = None,
) -> jax.Array:
    """KL(one ‖ other) at each observation."""
    first: Any = distribution(one, observations, choices, masks)
    return first.kl(distribution(other, observations, choices, masks))
