"""Each network's epochs, as one compiled call.

Only shapes and the kind of update are static. Rates, β and μ are arguments, so each of these
compiles once for a run, and runs that differ only in seed or order share the result.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedrac.core.plugins import blaming
from fedrac.learners.descent import Descent, descend, make_optimizer
from fedrac.learners.distributions import distribution
from fedrac.learners.ppo.losses import ActorBatch, CriticBatch, Loss, squared_error
from fedrac.models.networks import Layout, Network
from fedrac.models.passes import batch_outputs

Fitted = tuple[jax.Array, dict[str, jax.Array]]


class Learner(NamedTuple):
    """All that is static about one network's fit."""

    layout: Layout
    loss: Loss
    optimizer: str
    max_gradient_norm: float
    choices: tuple[int, ...]


class Occasion(NamedTuple):
    round: Any
    seed: Any


@partial(jax.jit, static_argnums=0)
def state_values(layout: Layout, critic: jax.Array, observations: jax.Array) -> jax.Array:
    return batch_outputs(layout.unpack(critic), observations)[:, 0]


@partial(jax.jit, static_argnums=0)
def fit_critic(
    learner: Learner, received: jax.Array, data: Any, descent: Descent, occasion: Occasion
) -> Fitted:
    """`data` holds observations and targets."""

    def batch_of(critic: Network, samples: Any, *facts: Any) -> CriticBatch:
        observations, targets = samples
        values = batch_outputs(critic, observations)[:, 0]
        return CriticBatch(observations, critic, *facts, values, targets)  # type: ignore[call-arg]

    fitted, whole = _fit(learner, learner.loss.critic, batch_of, received, data, descent, occasion)
    return fitted, {"critic_loss": squared_error(whole)}


@partial(jax.jit, static_argnums=0)
def fit_actor(
    learner: Learner,
    received: jax.Array,
    data: Any,
    descent: Descent,
    occasion: Occasion,
    beta: jax.Array,
) -> Fitted:
    """`data` holds observations, draws and advantages."""

    def batch_of(actor: Network, samples: Any, *facts: Any) -> ActorBatch:
        observations, draws, advantages, old, old_log_probs = samples
        new = distribution(actor, observations, learner.choices)
        log_ratio = new.log_prob(draws) - old_log_probs
        return ActorBatch(observations, actor, *facts, draws, advantages, old, new, log_ratio, beta)  # type: ignore[call-arg]

    observations, draws, _ = data
    old = distribution(learner.layout.unpack(received), observations, learner.choices)
    data = *data, old, old.log_prob(draws)
    fitted, whole = _fit(learner, learner.loss.actor, batch_of, received, data, descent, occasion)
    with blaming(f"The loss {type(learner.loss).__name__}: metrics()"):
        logged = {f"loss/{name}": jnp.mean(x) for name, x in learner.loss.metrics(whole).items()}
    return fitted, logged | {
        "kl": whole.old.kl(whole.new).mean(),
        "entropy": whole.new.entropy().mean(),
    }


def _fit(
    learner: Learner,
    loss: Callable[[Any], jax.Array],
    batch_of: Callable[..., Any],
    received: jax.Array,
    data: Any,
    descent: Descent,
    occasion: Occasion,
) -> tuple[jax.Array, Any]:
    """The fitted weights, and the whole rollout as a batch under them."""
    unpack, key = learner.layout.unpack, jax.random.key(occasion.seed)

    def batch(network: Network, numbered: Any) -> Any:
        rows, samples = numbered
        own_key = jax.random.fold_in(jax.random.fold_in(key, rows[0]), rows[-1])
        return batch_of(network, samples, unpack(received), occasion.round, own_key)

    def objective(network: Network, numbered: Any) -> jax.Array:
        with blaming(f"The loss {type(learner.loss).__name__}: {loss.__name__}()"):
            value = loss(batch(network, numbered))
            if value is None or jnp.shape(value):
                raise TypeError(f"It should return one number, such as a mean, not {value!r:.60}.")
            return jnp.asarray(value, jnp.float32)

    numbered = jnp.arange(len(data[0])), data
    optimizer = make_optimizer(learner.optimizer, learner.max_gradient_norm)
    fitted = descend(objective, received, numbered, descent, optimizer, unpack)
    return fitted, batch(unpack(fitted), numbered)
