"""Fit the critic and the actor to one rollout. The caller chooses the order."""

from functools import partial
from typing import Any

import jax
import numpy as np

from fedrac.core.arrays import Arrays
from fedrac.learners.advantages import explained_variance, generalised_advantages, standardised
from fedrac.learners.descent import Descent, descend, make_optimizer, minibatches
from fedrac.learners.distributions import distribution
from fedrac.learners.ppo.losses import ActorBatch, ActorLoss, critic_loss
from fedrac.learners.ppo.model import PPOModel
from fedrac.learners.protocol import Fit, Steering
from fedrac.models.networks import Layout
from fedrac.models.passes import batch_outputs
from fedrac.rollouts.steps import Rollout


class PPOUpdate:
    """One client's round: the networks as received, and normalised steps to learn from."""

    def __init__(self, model: PPOModel, received: Arrays, rollout: Rollout, number: int) -> None:
        self.model, self.settings = model, model.settings
        self.received, self.steps, self.round = received, rollout.steps, number
        self._optimizer = self.settings.optimizer, self.settings.max_gradient_norm
        self._as_received = self._advantages(received["critic"])

    def fit_critic(self, steering: Steering, rng: np.random.Generator) -> Fit:
        """Regress on λ-returns from the received critic, which are the same in every order."""
        values, advantages = self._as_received
        targets = (values + advantages).astype(np.float32)
        critic, loss = _fit_critic(
            self.model.critic,
            self._optimizer,
            self.received["critic"],
            (self.steps.observations, targets),
            self._descent("critic", steering, rng),
        )
        quality = explained_variance(values, targets)
        return np.asarray(critic), {"critic_loss": float(loss), "explained_variance": quality}

    def fit_actor(
        self, critic: np.ndarray, beta: float, steering: Steering, rng: np.random.Generator
    ) -> Fit:
        """Improve the received actor on the advantages that `critic` gives."""
        ppo = self.settings
        _, advantages = (
            self._as_received if critic is self.received["critic"] else self._advantages(critic)
        )
        if ppo.standardises:
            advantages = standardised(advantages)
        actor, kl, entropy = _fit_actor(
            self.model.actor,
            self._optimizer,
            ActorLoss(
                self.model.choices,
                ppo.objective,
                ppo.clip_range,
                ppo.max_ratio,
                ppo.entropy_bonus,
            ),
            self.received["actor"],
            (self.steps.observations, self.steps.draws, advantages.astype(np.float32)),
            self._descent("actor", steering, rng),
            beta,
        )
        return np.asarray(actor), {"kl": float(kl), "entropy": float(entropy)}

    def _advantages(self, critic: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values and advantages of the steps, according to `critic`."""
        steps, ppo = self.steps, self.settings
        values = np.asarray(_state_values(self.model.critic, critic, steps.observations))
        # Within an episode, a step's next observation is the next step's own.
        next_values, ends = np.roll(values, -1), steps.terminated | steps.truncated
        last_seen = steps.next_observations[ends]
        next_values[ends] = self.model.values(critic, last_seen, steps.draws[ends])[:, 0]
        return values, generalised_advantages(steps, values, next_values, ppo.gamma, ppo.gae_lambda)

    def _descent(self, network: str, steering: Steering, rng: np.random.Generator) -> Descent:
        ppo = self.settings
        batches = minibatches(rng, len(self.steps.rewards), ppo.batch_size, ppo.epochs)
        return Descent(batches, ppo.rate(network, self.round), steering)


# Only shapes and the kind of update are static. Rates, β and μ are arguments, so each of these
# compiles once for a run, and runs that differ only in seed or order share the result.


@partial(jax.jit, static_argnums=0)
def _state_values(layout: Layout, critic: jax.Array, observations: jax.Array) -> jax.Array:
    return batch_outputs(layout.unpack(critic), observations)[:, 0]


@partial(jax.jit, static_argnums=(0, 1))
def _fit_critic(
    layout: Layout, optimizer: tuple[str, float], received: jax.Array, data: Any, descent: Descent
) -> tuple[jax.Array, jax.Array]:
    optimizer = make_optimizer(*optimizer)
    fitted = descend(critic_loss, received, data, descent, optimizer, layout.unpack)
    return fitted, critic_loss(layout.unpack(fitted), data)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _fit_actor(
    layout: Layout,
    optimizer: tuple[str, float],
    loss: ActorLoss,
    received: jax.Array,
    samples: tuple[jax.Array, jax.Array, jax.Array],
    descent: Descent,
    beta: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    observations, draws, advantages = samples
    old: Any = distribution(layout.unpack(received), observations, loss.choices)
    data = ActorBatch(observations, draws, advantages, old, old.log_prob(draws))
    optimizer = make_optimizer(*optimizer)
    penalised = partial(loss, beta=beta)
    fitted = descend(penalised, received, data, descent, optimizer, layout.unpack)
    new = distribution(layout.unpack(fitted), observations, loss.choices)
    return fitted, old.kl(new).mean(), new.entropy().mean()
