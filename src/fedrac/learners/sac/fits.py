"""A round's gradient steps on SAC's actor, critics and temperature, as one compiled loop.

A sample is a column, as in `perceptron.forward`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedrac.learners.distributions import LOG_TWO_PI
from fedrac.learners.protocol import Steering
from fedrac.learners.sac.critics import LOG_TEMPERATURE, TwinCritics
from fedrac.models.networks import BoundNetwork, Layout
from fedrac.models.passes import batch_outputs

CRITIC_STEPS = 2  # for each of the actor's
WARM_UP = 10  # steps over which the rates rise, as Adam begins afresh in each round
ADAM = optax.scale_by_adam(b2=0.99)
TEMPERATURE_RATE = 0.005  # of its logarithm, for each of the actor's steps
WIDEST_SPREAD = 2.0  # by which a state's log_std may differ from the usual one
SHARPNESS = 4.0  # of the corners with which an action is squashed into its bounds


class Batch(NamedTuple):
    """One minibatch, as the networks see it."""

    observations: Any
    actions: Any
    rewards: Any
    next_observations: Any
    discounts: Any
    noise: Any  # standard normal, for an action
    recent_observations: Any = None  # of the client's latest steps, for `cautious.fit`


class Numbers(NamedTuple):
    """The settings, which are traced so that a new value forces no compile."""

    learning_rate: Any
    critic_learning_rate: Any
    tau: Any
    target_entropy: Any
    bounded: Any  # a column: whether each number of an action has bounds
    reach: Any  # for `cautious.fit`
    prices: tuple[tuple[Any, Any], ...] = ()  # each limit's multiplier, and its critics' weights


class Fitting(NamedTuple):
    """One network in the course of a round."""

    network: BoundNetwork
    moments: Any  # Adam's

    def stepped(self, gradient: Any, rate: Any, steering: Steering, start: Any) -> "Fitting":
        """Return it after one step, which `steering` bends in relation to the round's `start`."""
        if steering.proximal is not None:
            drift = optax.tree.sub(self.network, start)
            gradient = optax.tree.add_scale(gradient, steering.proximal, drift)
        direction, moments = ADAM.update(gradient, self.moments)
        if steering.correction is not None:
            direction = optax.tree.add(direction, steering.correction)
        rate *= jnp.minimum(1, moments.count / WARM_UP)
        return Fitting(optax.tree.add_scale(self.network, -rate, direction), moments)


@partial(jax.jit, static_argnums=0)
def fit(
    layouts: tuple[Layout, Layout],
    weights: tuple[jax.Array, jax.Array],
    steerings: tuple[Steering, Steering],
    batches: Batch,
    numbers: Numbers,
) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
    """Return the fitted actor and critics as flat vectors, and the steps' mean metrics.

    Args:
        layouts: The actor's and the critics'.
        weights: Theirs, as the round begins. The target critics begin there too.
        steerings: How a strategy bends the steps of each.
        batches: Arrays of [the actor's steps, CRITIC_STEPS, …].
        numbers: The settings.
    """
    first_actor, first_critic = (each.unpack(w) for each, w in zip(layouts, weights, strict=True))
    actors_steering, critics_steering = map(unpacked, layouts, steerings)

    def step(carry: Any, pair: Batch) -> tuple[Any, Any]:
        actor, critic, target, log_temperature = carry
        temperature = jnp.exp(log_temperature)

        def critics_step(critic: Fitting, batch: Batch) -> tuple[Fitting, jax.Array]:
            targets = _targets(actor.network, target, batch, numbers.bounded, temperature)
            loss, gradient = jax.value_and_grad(critics_loss)(critic.network, batch, targets)
            rate = numbers.critic_learning_rate
            return critic.stepped(gradient, rate, critics_steering, first_critic), loss

        critic, losses = jax.lax.scan(critics_step, critic, pair)
        target = optax.incremental_update(critic.network, target, CRITIC_STEPS * numbers.tau)
        # The second minibatch's noise has nothing to do with the first one's observations.
        drawn = pair.observations[0], pair.noise[1], numbers, temperature
        gradient, entropy = jax.grad(_actors_loss, has_aux=True)(
            actor.network, critic.network, *drawn
        )
        actor = actor.stepped(gradient, numbers.learning_rate, actors_steering, first_actor)
        shortfall = numbers.target_entropy - entropy / len(numbers.bounded)
        log_temperature += TEMPERATURE_RATE * jnp.tanh(10 * shortfall)
        return (actor, critic, target, log_temperature), (losses, entropy)

    first = [Fitting(network, ADAM.init(network)) for network in (first_actor, first_critic)]
    carry: Any = *first, first_critic, first_critic.weights[LOG_TEMPERATURE]
    (actor, critic, _, log_temperature), (losses, entropies) = jax.lax.scan(step, carry, batches)
    critics_weights = critic.network.weights | {LOG_TEMPERATURE: log_temperature}
    metrics = {"critic_loss": losses.mean(), "entropy": entropies.mean()}
    return flat(jax.tree.leaves(actor.network)), flat(critics_weights.values()), metrics


def unpacked(layout: Layout, steering: Steering) -> Steering:
    """Return `steering`, with any correction in the form of the network's gradient."""
    correction: Any = steering.correction
    correction = None if correction is None else layout.unpack(correction)
    return Steering(steering.proximal, correction)


def _targets(
    actor: BoundNetwork, target: BoundNetwork, batch: Batch, bounded: Any, temperature: Any
) -> jax.Array:
    """Return the rewards, and the soft value of what follows them, by the lower target critic."""
    actions, log_probs = sampled(actor, batch.next_observations, batch.noise, bounded)
    later = jnp.minimum(*values(target, batch.next_observations, actions))
    return batch.rewards + batch.discounts * (later - temperature * log_probs)


def critics_loss(critic: BoundNetwork, batch: Batch, targets: jax.Array) -> jax.Array:
    """Return the two critics' mean squared error."""
    one, other = values(critic, batch.observations, batch.actions)
    return jnp.mean((one - targets) ** 2 + (other - targets) ** 2) / 2


def _actors_loss(
    actor: BoundNetwork,
    critic: BoundNetwork,
    observations: jax.Array,
    noise: jax.Array,
    numbers: Numbers,
    temperature: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Return the loss, and the policy's entropy."""
    actions, log_probs = sampled(actor, observations, noise, numbers.bounded)
    worth = net_values(critic, numbers, observations, actions)
    return jnp.mean(temperature * log_probs - worth), -log_probs.mean()


def net_values(critic: BoundNetwork, numbers: Numbers, observations: Any, actions: Any) -> Any:
    """Return the two critics' mean value, less the priced costs."""
    layout = Layout(critic.architecture)
    total = sum(values(critic, observations, actions))
    for multiplier, weights in numbers.prices:
        total += multiplier * sum(values(layout.unpack(weights), observations, actions))
    return total / 2


def evaluated(
    first: BoundNetwork,
    steering: Steering,
    batches: Batch,
    numbers: Numbers,
    actions_in: Callable[[Batch], tuple[Any, Any]],
) -> tuple[BoundNetwork, BoundNetwork, jax.Array]:
    """Fit two critics to the values of an actor that stays as it is.

    Args:
        first: The critics, as the round begins.
        steering: How a strategy bends their steps, unpacked.
        batches: As for `fit`.
        numbers: The settings.
        actions_in: Returns a minibatch's actions and the actor's next ones, as critics see them.

    Returns:
        The critics, their smoothed targets, and each step's loss.
    """

    def step(carry: Any, batch: Batch) -> tuple[Any, jax.Array]:
        critic, target = carry
        actions, next_actions = actions_in(batch)
        one, other = values(target, batch.next_observations, next_actions)
        targets = batch.rewards + batch.discounts * (one + other) / 2
        batch = batch._replace(actions=actions)
        loss, gradient = jax.value_and_grad(critics_loss)(critic.network, batch, targets)
        critic = critic.stepped(gradient, numbers.critic_learning_rate, steering, first)
        return (critic, optax.incremental_update(critic.network, target, numbers.tau)), loss

    in_turn = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), batches)
    (critic, smoothed), losses = jax.lax.scan(
        step, (Fitting(first, ADAM.init(first)), first), in_turn
    )
    return critic.network, smoothed, losses


@partial(jax.jit, static_argnums=(0, 1))
def fit_costs(
    actions_in: Callable[[BoundNetwork, Numbers, Batch], tuple[Any, Any]],
    layouts: tuple[Layout, Layout],
    weights: tuple[jax.Array, jax.Array],
    steering: Steering,
    batches: Batch,
    numbers: Numbers,
) -> jax.Array:
    """Return one limit's critics, fitted to the received actor.

    `actions_in` is this module's or that of `cautious`. The other arguments are as for `fit`.
    """
    actor, critic = (each.unpack(w) for each, w in zip(layouts, weights, strict=True))
    as_seen = partial(actions_in, actor, numbers)
    _, smoothed, _ = evaluated(critic, unpacked(layouts[1], steering), batches, numbers, as_seen)
    return flat(smoothed.weights.values())


def actions_in(actor: BoundNetwork, numbers: Numbers, batch: Batch) -> tuple[Any, Any]:
    """Return a minibatch's actions, and the next ones that the actor draws."""
    next_actions, _ = sampled(actor, batch.next_observations, batch.noise, numbers.bounded)
    return batch.actions, next_actions


def sampled(actor: BoundNetwork, observations: Any, noise: Any, bounded: Any) -> tuple[Any, Any]:
    """Return the actions that `noise` draws from the policy, and their log probabilities.

    A bounded number is squashed by a clip with round corners, where SAC usually has tanh. So the
    deployed policy can simply clip its mean.
    """
    means, spreads = jnp.split(batch_outputs(actor, observations.T).T, 2)
    spreads = WIDEST_SPREAD * jnp.tanh(spreads / WIDEST_SPREAD)
    log_std = actor.log_std[:, None] + spreads - spreads.mean(1, keepdims=True)
    drawn = means + jnp.exp(log_std) * noise
    below = jax.nn.softplus(SHARPNESS * (-1 - drawn))
    above = jax.nn.softplus(SHARPNESS * (drawn - 1))
    actions = drawn + bounded * (below - above) / SHARPNESS
    log_slopes = bounded * (math.log1p(-math.exp(-2 * SHARPNESS)) - below - above)
    return actions, -(noise**2 / 2 + log_std + LOG_TWO_PI / 2 + log_slopes).sum(0)


def values(critic: BoundNetwork, observations: Any, actions: Any) -> list[jax.Array]:
    """Return each of the two critics' values."""
    assert isinstance(critic.architecture, TwinCritics)
    return critic.architecture.values(critic.weights, jnp.concatenate([observations, actions]))


def flat(arrays: Any) -> jax.Array:
    return jnp.concatenate([array.ravel() for array in arrays])
