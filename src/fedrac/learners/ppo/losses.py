"""What the actor and the critic minimise on a minibatch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from fedrac.config import Config
from fedrac.core.plugins import load_subclass
from fedrac.models.networks import BoundNetwork


@dataclass(frozen=True)
class Batch:
    """A minibatch. Each array has a sample a row."""

    observations: jax.Array  # normalised
    network: BoundNetwork  # as it is now: `layers` of (weights, biases), and `log_std`
    received: BoundNetwork  # as the client received it
    round: jax.Array
    key: jax.Array  # for jax.random: seeded, and another for each minibatch


@dataclass(frozen=True)
class ActorBatch(Batch):
    """One minibatch, as the actor's loss gets it."""

    actions: jax.Array  # as drawn, before any clipping
    advantages: jax.Array
    old: Any  # the distribution that drew the actions, with log_prob(actions), kl(other), entropy()
    new: Any  # the one that is being fitted
    log_ratio: jax.Array  # of their probabilities, new over old
    beta: jax.Array


@dataclass(frozen=True)
class CriticBatch(Batch):
    values: jax.Array
    targets: jax.Array


@dataclass(frozen=True)
class Loss:
    """PPO's losses. Subclass this for your own, and override any of its methods.

    They are compiled and differentiated, so write them with `jax.numpy`, and keep no state.

    Attributes:
        options: The settings under [federation.options].
    """

    objective: str
    clip_range: float
    max_ratio: float
    entropy_bonus: float
    critic_l2: float
    options: Mapping[str, Any] = field(hash=False)

    def actor(self, batch: ActorBatch) -> jax.Array:
        """Return the one number that the actor minimises on `batch`."""
        ratio = jnp.exp(jnp.minimum(batch.log_ratio, math.log(self.max_ratio)))
        gain = ratio * batch.advantages
        if self.objective == "kl":
            gain -= batch.beta * batch.old.kl(batch.new)
        else:
            clipped = ratio.clip(1 - self.clip_range, 1 + self.clip_range)
            gain = jnp.minimum(gain, clipped * batch.advantages)
        if self.entropy_bonus:
            gain += self.entropy_bonus * batch.new.entropy()
        return -gain.mean()

    def critic(self, batch: CriticBatch) -> jax.Array:
        """Return the one number that the critic minimises on `batch`."""
        loss = squared_error(batch)
        if self.critic_l2:
            matrices = [array for array in batch.network.arrays if array.ndim > 1]
            loss += self.critic_l2 * sum((matrix**2).sum() for matrix in matrices)
        return loss

    def metrics(self, batch: ActorBatch) -> dict[str, jax.Array]:
        """Return numbers to log, by name. `batch` is the whole rollout, under the fitted actor."""
        return {}


def squared_error(batch: CriticBatch) -> jax.Array:
    return jnp.mean((batch.values - batch.targets) ** 2)


def loss_of(config: Config) -> Loss:
    """Return the run's loss. Equal settings give equal losses, which share compiled code."""
    ppo = config.ppo
    kind = load_subclass("ppo.loss", ppo.loss or Loss, Loss, config.import_path)
    options = config.federation.options if ppo.loss else {}
    return kind(
        ppo.objective, ppo.clip_range, ppo.max_ratio, ppo.entropy_bonus, ppo.critic_l2, options
    )
