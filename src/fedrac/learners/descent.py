"""Minibatch gradient descent, as one compiled loop."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedrac.learners.protocol import Steering
from fedrac.models.networks import ADAM

if TYPE_CHECKING:  # it is slow to load, and a fit on the kernel does without it
    import optax


class Descent(NamedTuple):
    """What varies between fits. It is traced, so a new value forces no compile."""

    batches: Any  # sample indices, one minibatch a row
    learning_rate: Any
    steering: Steering
    anchor: Any = None  # the flat weights that a proximal term pulls towards, if not the start


def minibatches(rng: np.random.Generator, samples: int, batch_size: int, epochs: int) -> np.ndarray:
    """Return sample indices, one minibatch a row. An epoch leaves out any that fill none."""
    batch_size = min(batch_size, samples)
    used = samples - samples % batch_size
    shuffles = [rng.permutation(samples)[:used] for _ in range(epochs)]
    return np.array(shuffles, np.int32).reshape(-1, batch_size)


def make_optimizer(name: str, max_gradient_norm: float) -> "optax.GradientTransformation":
    """Return what turns a gradient into a direction: clipping, and then any Adam.

    The rate is applied afterwards, so that a new one never forces a compile.
    """
    import optax

    scaling = optax.scale_by_adam(**ADAM) if name == "adam" else optax.identity()
    return optax.chain(optax.clip_by_global_norm(max_gradient_norm), scaling)


def descend(
    loss: Callable[[Any, Any], jax.Array],
    received: jax.Array,
    data: Any,
    descent: Descent,
    optimizer: "optax.GradientTransformation",
    unpack: Callable[[Any], Any] = lambda flat: flat,
    project: Callable[[Any], Any] = lambda weights: weights,
) -> jax.Array:
    """Take a step on each minibatch, and return the weights as a flat vector.

    Args:
        loss: Gives a number for the unpacked weights and a minibatch of `data`.
        received: The flat weights to start from.
        data: Arrays with a row for each sample.
        descent: The minibatches, the rate and the strategy's steering.
        optimizer: Turns each gradient into a direction.
        unpack: Turns flat weights into what `loss` takes.
        project: Is applied to the weights after each step.
    """
    import optax

    batches, learning_rate, steering, anchor = descent
    start = unpack(received)
    anchor = start if anchor is None else unpack(anchor)
    correction = None if steering.correction is None else unpack(steering.correction)

    def step(carry: tuple[Any, Any], rows: jax.Array) -> tuple[tuple[Any, Any], None]:
        weights, memory = carry
        batch = jax.tree.map(lambda array: array.at[rows].get(mode="promise_in_bounds"), data)
        gradient = jax.grad(loss)(weights, batch)
        if steering.proximal is not None:
            drift = optax.tree.sub(weights, anchor)
            gradient = optax.tree.add_scale(gradient, steering.proximal, drift)
        direction, memory = optimizer.update(gradient, memory)
        if correction is not None:
            direction = optax.tree.add(direction, correction)
        return (project(optax.tree.add_scale(weights, -learning_rate, direction)), memory), None

    (fitted, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), batches)
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(fitted)])
