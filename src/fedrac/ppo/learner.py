"""Fit the critic and the actor to one rollout. The caller chooses the order."""

from functools import partial
from typing import Any

import jax
import numpy as np

from fedrac.arrays import Arrays
from fedrac.ppo.advantages import explained_variance, generalised_advantages, standardised
from fedrac.ppo.descent import descend, direction_finder, minibatches
from fedrac.ppo.distributions import distribution
from fedrac.ppo.losses import ActorBatch, ActorLoss, critic_loss
from fedrac.ppo.networks import Layout, Perceptrons
from fedrac.ppo.passes import batch_outputs
from fedrac.ppo.steering import Steering
from fedrac.steps import Steps

Fit = tuple[np.ndarray, dict[str, float]]  # a network's new weights, and metrics


class Lesson:
    """One client's round: the networks as received, and normalised steps to learn from."""

    def __init__(
        self, networks: Perceptrons, received: Arrays, steps: Steps, round_number: int
    ) -> None:
        self.networks, self.settings = networks, networks.settings
        self.received, self.steps, self.round = received, steps, round_number
        self._optimizer = self.settings.optimizer, self.settings.max_gradient_norm
        self._as_received = self._judge(received["critic"])

    def fit_critic(self, steering: Steering, rng: np.random.Generator) -> Fit:
        """Regress on λ-returns from the received critic, which are the same in every order."""
        values, advantages = self._as_received
        targets = (values + advantages).astype(np.float32)
        critic, loss = _fit_critic(
            self.networks.critic,
            self._optimizer,
            self.received["critic"],
            (self.steps.observations, targets),
            (self._batches(rng), self.settings.rate("critic", self.round), steering),
        )
        quality = explained_variance(values, targets)
        return np.asarray(critic), {"critic_loss": float(loss), "explained_variance": quality}

    def fit_actor(
        self, critic: np.ndarray, beta: float, steering: Steering, rng: np.random.Generator
    ) -> Fit:
        """Improve the received actor on the advantages that `critic` gives."""
        ppo = self.settings
        _, advantages = (
            self._as_received if critic is self.received["critic"] else self._judge(critic)
        )
        if ppo.standardises:
            advantages = standardised(advantages)
        actor, kl, entropy = _fit_actor(
            self.networks.actor,
            self._optimizer,
            ActorLoss(
                self.networks.choices,
                ppo.objective,
                ppo.clip_range,
                ppo.max_ratio,
                ppo.entropy_bonus,
            ),
            self.received["actor"],
            (self.steps.observations, self.steps.draws, advantages.astype(np.float32)),
            (self._batches(rng), ppo.rate("actor", self.round), steering),
            beta,
        )
        return np.asarray(actor), {"kl": float(kl), "entropy": float(entropy)}

    def _judge(self, critic: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values and advantages of the steps, according to `critic`."""
        steps, ppo = self.steps, self.settings
        values = np.asarray(_state_values(self.networks.critic, critic, steps.observations))
        # Within an episode, a step's next observation is the next step's own.
        next_values, ends = np.roll(values, -1), steps.terminated | steps.truncated
        last_seen = steps.next_observations[ends]
        next_values[ends] = self.networks.values(critic, last_seen, steps.draws[ends])[:, 0]
        return values, generalised_advantages(steps, values, next_values, ppo.gamma, ppo.gae_lambda)

    def _batches(self, rng: np.random.Generator) -> np.ndarray:
        ppo = self.settings
        return minibatches(rng, len(self.steps.rewards), ppo.batch_size, ppo.epochs)


# Only shapes and the kind of update are static. Rates, β and μ are arguments, so each of these
# compiles once for a run, and runs that differ only in seed or order share the result.


@partial(jax.jit, static_argnums=0)
def _state_values(layout: Layout, critic: jax.Array, observations: jax.Array) -> jax.Array:
    return batch_outputs(layout.unpack(critic).layers, observations)[:, 0]


@partial(jax.jit, static_argnums=(0, 1))
def _fit_critic(
    layout: Layout, optimizer: tuple[str, float], received: jax.Array, data: Any, course: Any
) -> tuple[jax.Array, jax.Array]:
    batches, rate, steering = course
    finder = direction_finder(*optimizer)
    fitted = descend(critic_loss, received, data, batches, rate, steering, finder, layout.unpack)
    return fitted, critic_loss(layout.unpack(fitted), data)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _fit_actor(
    layout: Layout,
    optimizer: tuple[str, float],
    loss: ActorLoss,
    received: jax.Array,
    samples: tuple[jax.Array, jax.Array, jax.Array],
    course: Any,
    beta: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    observations, draws, advantages = samples
    batches, rate, steering = course
    old: Any = distribution(layout.unpack(received), observations, loss.choices)
    data = ActorBatch(observations, draws, advantages, old, old.log_prob(draws))
    finder = direction_finder(*optimizer)
    penalised = partial(loss, beta=beta)
    fitted = descend(penalised, received, data, batches, rate, steering, finder, layout.unpack)
    new = distribution(layout.unpack(fitted), observations, loss.choices)
    return fitted, old.kl(new).mean(), new.entropy().mean()
