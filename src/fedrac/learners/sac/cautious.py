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

from fedrac.learners.distributions import LOG_TWO_PI
from fedrac.learners.protocol import Steering
from fedrac.learners.sac.fits import (
    ADAM,
    Batch,
    Fitting,
    Numbers,
    evaluated,
    flat,
    net_values,
    unpacked,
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
    as_seen = partial(actions_in, received, numbers)
    critic, smoothed, losses = evaluated(first_critic, critics_steering, batches, numbers, as_seen)

    def total_value(pushed: jax.Array, seen: jax.Array) -> jax.Array:
        return net_values(smoothed, numbers, seen, pushed).sum()

    def actors_loss(actor: BoundNetwork, seen: jax.Array, aims: jax.Array) -> jax.Array:
        return jnp.mean(((_means(actor, seen) - aims) / std) ** 2)

    def actors_step(actor: Fitting, batch: Batch) -> tuple[Fitting, None]:
        seen = batch.recent_observations
        slopes = jax.grad(total_value)(_pushes(received, numbers, seen, batch.noise), seen)
        uphill = slopes / (jnp.sqrt(jnp.mean(slopes**2)) + 1e-12)
        aims = _means(received, seen) + numbers.reach * std * uphill
        aims = jnp.where(numbers.bounded, aims.clip(-1 - std, 1 + std), aims)
        gradient = jax.grad(actors_loss)(actor.network, seen, aims)
        return actor.stepped(gradient, numbers.learning_rate, actors_steering, received), None

    every_other = jax.tree.map(lambda array: array[:, 0], batches)
    actor, _ = jax.lax.scan(actors_step, Fitting(received, ADAM.init(received)), every_other)
    entropy = (received.log_std + (1 + LOG_TWO_PI) / 2).sum()
    metrics = {"critic_loss": losses.mean(), "entropy": entropy}
    return flat(jax.tree.leaves(actor.network)), flat(critic.weights.values()), metrics


def actions_in(actor: BoundNetwork, numbers: Numbers, batch: Batch) -> tuple[Any, Any]:
    """Return how far a minibatch's actions lay from the means, and the pushes of the next ones."""
    std = jnp.exp(actor.log_std)[:, None]
    taken = (batch.actions - _means(actor, batch.observations)) / std
    return taken, _pushes(actor, numbers, batch.next_observations, batch.noise)


def _pushes(actor: BoundNetwork, numbers: Numbers, observations: Any, noise: Any) -> jax.Array:
    """Return what is left of `noise`, once the actions are clipped."""
    std = jnp.exp(actor.log_std)[:, None]
    means = _means(actor, observations)
    drawn = means + std * noise
    return (jnp.where(numbers.bounded, drawn.clip(-1, 1), drawn) - means) / std


def _means(actor: BoundNetwork, observations: Any) -> jax.Array:
    return batch_outputs(actor, observations.T).T[: len(actor.log_std)]
