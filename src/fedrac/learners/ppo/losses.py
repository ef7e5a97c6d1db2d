"""What the actor and the critic minimise on a minibatch."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedrac.learners.distributions import distribution
from fedrac.models.networks import Network
from fedrac.models.passes import batch_outputs


class ActorBatch(NamedTuple):
    observations: jax.Array
    draws: jax.Array
    advantages: jax.Array
    old: Any  # the Distribution that drew the samples
    old_log_probs: jax.Array


@dataclass(frozen=True)
class ActorLoss:
    choices: tuple[int, ...]
    objective: str
    clip_range: float
    max_ratio: float
    entropy_bonus: float

    def __call__(self, actor: Network, batch: ActorBatch, beta: jax.Array) -> jax.Array:
        new = distribution(actor, batch.observations, self.choices)
        log_ratio = new.log_prob(batch.draws) - batch.old_log_probs
        ratio = jnp.exp(jnp.minimum(log_ratio, math.log(self.max_ratio)))
        gain = ratio * batch.advantages
        if self.objective == "kl":
            gain -= beta * batch.old.kl(new)
        else:
            clipped = ratio.clip(1 - self.clip_range, 1 + self.clip_range)
            gain = jnp.minimum(gain, clipped * batch.advantages)
        if self.entropy_bonus:
            gain += self.entropy_bonus * new.entropy()
        return -gain.mean()


def critic_loss(critic: Network, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
    observations, targets = batch
    return jnp.mean((batch_outputs(critic, observations)[:, 0] - targets) ** 2)
