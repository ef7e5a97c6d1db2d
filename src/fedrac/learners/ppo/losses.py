"""What the actor and the critic minimise on a minibatch.

The arrays are JAX's, but JAX is not imported, so a strategy's file may hold its loss too.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fedrac.config import Config
from fedrac.core.plugins import load_subclass
from fedrac.models.networks import BoundNetwork

Array = Any


@dataclass(frozen=True)
class Batch:
    """A minibatch. Each array has a sample a row."""

    observations: Array  # normalised
    network: BoundNetwork  # as it is now: `layers` of (weights, biases), and `log_std`
    received: BoundNetwork  # as the client received it from the coordinator
    round: Array
    key: Array  # for jax.random: seeded, and another for each minibatch
    rewards: Array  # scaled, as the critic's values are
    next_observations: Array  # the true ones, also where an episode ended
    terminated: Array
    truncated: Array  # by a time limit, or by the rollout's end
    from_strategy: Mapping[str, Array]  # what the strategy's `loss_values` gave this client
    state: Mapping[str, Array]  # the client's own, as `Loss.next_state` last left it


@dataclass(frozen=True)
class ActorBatch(Batch):
    """One minibatch, as the actor's loss gets it."""

    actions: Array  # as drawn, before any clipping
    advantages: Array
    old: Any  # the distribution that drew the actions, with log_prob(actions), kl(other), entropy()
    new: Any  # the one that is being fitted
    log_ratio: Array  # of their probabilities, new over old
    global_policy: Any  # that of `received`. It is `old` until a second local rollout
    beta: Array
    entropy_bonus: Array  # as it has decayed by this round


@dataclass(frozen=True)
class CriticBatch(Batch):
    values: Array
    targets: Array


@dataclass(frozen=True)
class Loss:
    """PPO's losses. Subclass this for your own, and override any of its methods.

    They are compiled and differentiated, so write them with `jax.numpy`, and keep nothing on
    `self`: what a client should remember goes through `next_state`.

    Attributes:
        options: The settings under [federation.options].
    """

    objective: str
    clip_range: float
    max_ratio: float
    entropy_bonus: float
    critic_l2: float
    options: Mapping[str, Any] = field(hash=False)

    def actor(self, batch: ActorBatch) -> Array:
        """Return the one number that the actor minimises on `batch`."""
        jnp = batch.log_ratio.__array_namespace__()
        ratio = jnp.exp(jnp.minimum(batch.log_ratio, math.log(self.max_ratio)))
        gain = ratio * batch.advantages
        if self.objective == "kl":
            gain -= batch.beta * batch.old.kl(batch.new)
        else:
            clipped = ratio.clip(1 - self.clip_range, 1 + self.clip_range)
            gain = jnp.minimum(gain, clipped * batch.advantages)
        if self.entropy_bonus:
            gain += batch.entropy_bonus * batch.new.entropy()
        return -gain.mean()

    def critic(self, batch: CriticBatch) -> Array:
        """Return the one number that the critic minimises on `batch`."""
        loss = squared_error(batch)
        if self.critic_l2:
            matrices = [array for array in batch.network.arrays if array.ndim > 1]
            loss += self.critic_l2 * sum((matrix**2).sum() for matrix in matrices)
        return loss

    def metrics(self, batch: ActorBatch) -> dict[str, Array]:
        """Return numbers to log, by name. `batch` is the whole rollout, under the fitted actor."""
        return {}

    def initial_state(self) -> dict[str, Any]:
        """Return the numbers or arrays that are a client's `batch.state` at first, by name."""
        return {}

    def next_state(self, batch: ActorBatch) -> Mapping[str, Array]:
        """Return the client's next state. `batch` is the whole rollout, under the fitted actor.

        The state stays with the client, and is committed with the round.
        """
        return batch.state


def squared_error(batch: CriticBatch) -> Array:
    return ((batch.values - batch.targets) ** 2).mean()


def loss_of(config: Config) -> Loss:
    """Return the run's loss. Equal settings give equal losses, which share compiled code."""
    ppo = config.ppo
    kind = load_subclass("ppo.loss", config.loss or Loss, Loss, config.import_path)
    options = config.federation.options if config.loss else {}
    return kind(
        ppo.objective, ppo.clip_range, ppo.max_ratio, ppo.entropy_bonus, ppo.critic_l2, options
    )
