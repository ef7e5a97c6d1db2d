"""A round's gradient steps for an actor that is already good, as after an imitation.

Its noise is small, so an action nearly follows from its observation, and the usual critics would
take the one for the other. These see only how far an action lay from the received actor's mean, in
deviations of the noise. They learn that actor's values, and it then takes one short step uphill.
The noise stays as it is, and no temperature counts.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fedrac.learners.distributions import LOG_TWO_PI
from fedrac.learners.protocol import Steering
from fedrac.learners.sac.fits import (
    ADAM,
    Batch,
    Fitting,
    Numbers,
    critics_loss,
    flat,
    unpacked,
    values,
)
from fedrac.models.networks import BoundNetwork, Layout
from fedrac.models.passes import batch_outputs


@partial(jax.jit, static_argnums=0)
def fit(
    layouts: tuple[Layout, Layout],
    weights: tuple[jax.Array, jax.Array],
    steerings: tuple[Steering, Steering],
    batches: Batch,
    numbers: Numbers,
) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
    """Return the fitted actor and critics, and the metrics, as `fits.fit` does.

    The actor aims `numbers.reach` deviations uphill, where the critics' slope has its usual size.
    """
    received, first_critic = (each.unpack(w) for each, w in zip(layouts, weights, strict=True))
    actors_steering, critics_steering = map(unpacked, layouts, steerings)
    std = jnp.exp(received.log_std)[:, None]

    def pushes(observations: Any, noise: Any) -> jax.Array:
        """Return what is left of `noise`, once the actions are clipped."""
        means = _means(received, observations)
        drawn = means + std * noise
        return (jnp.where(numbers.bounded, drawn.clip(-1, 1), drawn) - means) / std

    def critics_step(carry: Any, batch: Batch) -> tuple[Any, jax.Array]:
        critic, target = carry
        later = batch.next_observations
        one, other = values(target, later, pushes(later, batch.noise))
        targets = batch.rewards + batch.discounts * (one + other) / 2
        batch = batch._replace(actions=(batch.actions - _means(received, batch.observations)) / std)
        loss, gradient = jax.value_and_grad(critics_loss)(critic.network, batch, targets)
        critic = critic.stepped(
            gradient, numbers.critic_learning_rate, critics_steering, first_critic
        )
        return (critic, optax.incremental_update(critic.network, target, numbers.tau)), loss

    in_turn = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), batches)
    first = Fitting(first_critic, ADAM.init(first_critic)), first_critic
    (critic, smoothed), losses = jax.lax.scan(critics_step, first, in_turn)

    def total_value(pushed: jax.Array, seen: jax.Array) -> jax.Array:
        one, other = values(smoothed, seen, pushed)
        return (one + other).sum()

    def actors_loss(actor: BoundNetwork, seen: jax.Array, aims: jax.Array) -> jax.Array:
        return jnp.mean(((_means(actor, seen) - aims) / std) ** 2)

    def actors_step(actor: Fitting, batch: Batch) -> tuple[Fitting, None]:
        seen = batch.recent_observations
        slopes = jax.grad(total_value)(pushes(seen, batch.noise), seen)
        uphill = slopes / (jnp.sqrt(jnp.mean(slopes**2)) + 1e-12)
        aims = _means(received, seen) + numbers.reach * std * uphill
        aims = jnp.where(numbers.bounded, aims.clip(-1 - std, 1 + std), aims)
        gradient = jax.grad(actors_loss)(actor.network, seen, aims)
        return actor.stepped(gradient, numbers.learning_rate, actors_steering, received), None

    every_other = jax.tree.map(lambda array: array[:, 0], batches)
    actor, _ = jax.lax.scan(actors_step, Fitting(received, ADAM.init(received)), every_other)
    entropy = (received.log_std + (1 + LOG_TWO_PI) / 2).sum()
    metrics = {"critic_loss": losses.mean(), "entropy": entropy}
    return flat(jax.tree.leaves(actor.network)), flat(critic.network.weights.values()), metrics


def _means(actor: BoundNetwork, observations: Any) -> jax.Array:
    return batch_outputs(actor, observations.T).T[: len(actor.log_std)]
