"""A network's gradient steps as one compiled call, and the passes before and after them.

Only shapes and the kind of update are static. Rates, β and μ are arguments, so each of these
compiles once for a run, and runs that differ only in seed or order share the result.
"""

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


class Learner(NamedTuple):
    """All that is static about one network's fit."""

    network: str
    layout: Layout
    loss: Loss
    optimizer: str
    max_gradient_norm: float
    choices: tuple[int, ...]


class ActorSamples(NamedTuple):
    observations: Any
    draws: Any
    advantages: Any
    old: Any  # the Distribution that drew them
    old_log_probs: Any
    masks: Any = None


class CriticSamples(NamedTuple):
    observations: Any
    targets: Any
    twins: Any = None  # their observations. A value is then less this share of its twin's
    twin_weights: Any = None


class LossContext(NamedTuple):
    """What a loss is told beside its samples."""

    received: Any
    round: Any
    seed: Any
    beta: Any = 0.0


@partial(jax.jit, static_argnums=0)
def state_values(layout: Layout, critic: jax.Array, observations: jax.Array) -> jax.Array:
    return batch_outputs(layout.unpack(critic), observations)[:, 0]


@partial(jax.jit, static_argnums=0)
def as_drawn(
    learner: Learner, actor: jax.Array, observations: Any, draws: Any, masks: Any
) -> tuple[Any, Any]:
    """The distribution that `draws` came from, and their log probabilities."""
    old = distribution(learner.layout.unpack(actor), observations, learner.choices, masks)
    return old, old.log_prob(draws)


@partial(jax.jit, static_argnums=0)
def fit(
    learner: Learner, start: jax.Array, samples: Any, descent: Descent, occasion: LossContext
) -> jax.Array:
    def objective(network: Network, numbered: tuple[jax.Array, Any]) -> jax.Array:
        batch = _batch(learner, network, *numbered, occasion)
        with blaming(f"The loss {type(learner.loss).__name__}: {learner.network}()"):
            value = getattr(learner.loss, learner.network)(batch)
            if value is None or jnp.shape(value):
                raise TypeError(f"It should return one number, such as a mean, not {value!r:.60}.")
            return jnp.asarray(value, jnp.float32)

    numbered = jnp.arange(len(samples.observations)), samples
    optimizer = make_optimizer(learner.optimizer, learner.max_gradient_norm)
    return descend(objective, start, numbered, descent, optimizer, learner.layout.unpack)


@partial(jax.jit, static_argnums=0)
def measure(
    learner: Learner, fitted: jax.Array, samples: Any, occasion: LossContext
) -> dict[str, jax.Array]:
    """A fitted network's metrics, over the whole rollout."""
    whole: Any = _batch(learner, learner.layout.unpack(fitted), jnp.arange(1), samples, occasion)
    if isinstance(whole, CriticBatch):
        return {"critic_loss": squared_error(whole)}
    with blaming(f"The loss {type(learner.loss).__name__}: metrics()"):
        logged = {f"loss/{name}": jnp.mean(x) for name, x in learner.loss.metrics(whole).items()}
    return logged | {"kl": whole.old.kl(whole.new).mean(), "entropy": whole.new.entropy().mean()}


def _batch(
    learner: Learner, network: Network, rows: jax.Array, samples: Any, occasion: LossContext
) -> ActorBatch | CriticBatch:
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(occasion.seed), rows[0]), rows[-1])
    observations = samples.observations
    received = learner.layout.unpack(occasion.received)
    common = observations, network, received, occasion.round, key
    if isinstance(samples, CriticSamples):
        values = batch_outputs(network, observations)[:, 0]
        if samples.twins is not None:
            values -= samples.twin_weights * batch_outputs(network, samples.twins)[:, 0]
        return CriticBatch(*common, values, samples.targets)
    new = distribution(network, observations, learner.choices, samples.masks)
    log_ratio = new.log_prob(samples.draws) - samples.old_log_probs
    return ActorBatch(
        *common, samples.draws, samples.advantages, samples.old, new, log_ratio, occasion.beta
    )
