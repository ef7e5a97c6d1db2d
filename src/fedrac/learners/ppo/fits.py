"""A network's gradient steps as one compiled call, and the passes before and after them.

Only shapes and the kind of update are static. Rates, β and μ are arguments, so each of these
compiles once for a run, and runs that differ only in seed or order share the result.
"""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedrac.core.plugins import blaming
from fedrac.learners.descent import Descent, descend, make_optimizer, minibatches
from fedrac.learners.distributions import distribution
from fedrac.learners.inputs import next_observations_of, observations_of
from fedrac.learners.ppo.losses import ActorBatch, CriticBatch, Loss, squared_error
from fedrac.models.networks import BoundNetwork, Layout
from fedrac.models.passes import Sequences, batch_outputs
from fedrac.rollouts.trajectory import Rollout


class FitPlan(NamedTuple):
    """All that is static about one network's fit."""

    network: str
    layout: Layout
    loss: Loss
    optimizer: str
    max_gradient_norm: float
    choices: tuple[int, ...]


class Transitions(NamedTuple):
    """What followed each step. It is None throughout for PPO's own loss, which reads none of it."""

    rewards: Any = None
    next_observations: Any = None
    terminated: Any = None
    truncated: Any = None


class ActorSamples(NamedTuple):
    """The steps that the actor learns from, with a row for each."""

    observations: Any
    raw_actions: Any
    advantages: Any
    old: Any  # the Distribution that drew them
    old_log_probs: Any
    masks: Any = None
    transitions: Transitions = Transitions()


class CriticSamples(NamedTuple):
    """The steps that the critic learns from, with a row for each."""

    observations: Any
    targets: Any
    twins: Any = None  # their observations. A value is then less this share of its twin's
    twin_weights: Any = None
    transitions: Transitions = Transitions()


class LossContext(NamedTuple):
    """What a loss is told beside its samples."""

    received: Any
    round: Any
    seed: Any
    beta: Any = 0.0
    entropy_share: Any = 1.0
    from_strategy: Mapping[str, Any] = {}
    state: Mapping[str, Any] = {}


class Engine:
    """Passes one network over one rollout's observations in JAX, and fits it to them.

    This one takes any loss and any network without memory. `fused.py` and `recurrent.py` have
    the other two.

    Attributes:
        inputs: The observations, as the samples of `fit` hold them.
    """

    def __init__(self, plan: FitPlan, rollout: Rollout) -> None:
        self.plan = plan
        self.rollout = rollout
        self.steps = rollout.steps

    @cached_property
    def inputs(self) -> Any:
        return jax.device_put(observations_of(self.rollout))

    def values(self, critic: np.ndarray) -> np.ndarray:
        """Return the value that `critic` gives to each observation."""
        return np.asarray(state_values(self.plan.layout, critic, self.inputs))

    def values_after(self, critic: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the value of the next observation at each of the numbered steps `ends`."""
        return self.plan.layout.unpack(critic)(next_observations_of(self.rollout, ends))[:, 0]

    def old_policy(self, actor: np.ndarray, masks: Any) -> tuple[Any, Any]:
        """Return the distribution that the raw actions came from, and their log probabilities."""
        return old_policy(self.plan, actor, self.inputs, self.steps.raw_actions, masks)

    def minibatches(self, rng: np.random.Generator, batch_size: int, epochs: int) -> np.ndarray:
        """Return the steps' indices, one minibatch a row."""
        return minibatches(rng, len(self.steps.rewards), batch_size, epochs)

    def fit(
        self, start: np.ndarray, samples: Any, descent: Descent, context: LossContext
    ) -> np.ndarray:
        """Return the weights after `descent`'s steps on `samples`, from `start`."""
        return np.asarray(fit(self.plan, start, samples, descent, context))

    def measure(self, fitted: np.ndarray, samples: Any, context: LossContext) -> dict[str, Any]:
        """Return the metrics of the `fitted` weights, over all of `samples`."""
        return measure(self.plan, fitted, samples, context)


@partial(jax.jit, static_argnums=0)
def state_values(layout: Layout, critic: jax.Array, observations: jax.Array) -> jax.Array:
    """Return the value that `critic` gives to each observation."""
    return batch_outputs(layout.unpack(critic), observations)[:, 0]


@partial(jax.jit, static_argnums=0)
def old_policy(
    plan: FitPlan, actor: jax.Array, observations: Any, raw_actions: Any, masks: Any
) -> tuple[Any, Any]:
    """Return the distribution that `raw_actions` came from, and their log probabilities."""
    old = distribution(plan.layout.unpack(actor), observations, plan.choices, masks)
    return old, old.log_prob(raw_actions)


@partial(jax.jit, static_argnums=0)
def fit(
    plan: FitPlan, start: jax.Array, samples: Any, descent: Descent, context: LossContext
) -> jax.Array:
    """Return the weights after `descent`'s steps on the plan's loss, from `start`."""

    def objective(network: BoundNetwork, numbered: tuple[jax.Array, Any]) -> jax.Array:
        batch = _batch(plan, network, *numbered, context)
        with blaming(f"The loss {type(plan.loss).__name__}: {plan.network}()"):
            value = getattr(plan.loss, plan.network)(batch)
            if value is None or jnp.shape(value):
                raise TypeError(f"It should return one number, such as a mean, not {value!r:.60}.")
            return jnp.asarray(value, jnp.float32)

    numbered = jnp.arange(len(jax.tree.leaves(samples)[0])), samples
    optimizer = make_optimizer(plan.optimizer, plan.max_gradient_norm)
    return descend(objective, start, numbered, descent, optimizer, plan.layout.unpack)


@partial(jax.jit, static_argnums=0)
def measure(
    plan: FitPlan, fitted: jax.Array, samples: Any, context: LossContext
) -> dict[str, jax.Array]:
    """Return a fitted network's metrics, over the whole rollout."""
    batch: Any = _batch(plan, plan.layout.unpack(fitted), jnp.arange(1), samples, context)
    if isinstance(batch, CriticBatch):
        return {"critic_loss": squared_error(batch)}
    with blaming(f"The loss {type(plan.loss).__name__}: metrics()"):
        logged = {f"loss/{name}": jnp.mean(x) for name, x in plan.loss.metrics(batch).items()}
    return logged | {"kl": batch.old.kl(batch.new).mean(), "entropy": batch.new.entropy().mean()}


@partial(jax.jit, static_argnums=0)
def next_state(
    plan: FitPlan, fitted: jax.Array, samples: ActorSamples, context: LossContext
) -> dict[str, jax.Array]:
    """Return the state that the loss keeps for a client, after the actor was `fitted`."""
    batch: Any = _batch(plan, plan.layout.unpack(fitted), jnp.arange(1), samples, context)
    with blaming(f"The loss {type(plan.loss).__name__}: next_state()"):
        state = {name: jnp.asarray(x) for name, x in plan.loss.next_state(batch).items()}
        if jax.tree.map(jnp.shape, state) != jax.tree.map(jnp.shape, context.state):
            raise TypeError("It should return the names and the shapes of initial_state().")
    return state


def _batch(
    plan: FitPlan, network: BoundNetwork, rows: jax.Array, samples: Any, context: LossContext
) -> ActorBatch | CriticBatch:
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(context.seed), rows[0]), rows[-1])
    observations = samples.observations
    received = plan.layout.unpack(context.received)
    common = samples.transitions._asdict() | {
        "observations": _observations_in(samples),
        "network": network,
        "received": received,
        "round": context.round,
        "key": key,
        "from_strategy": context.from_strategy,
        "state": context.state,
    }
    if isinstance(samples, CriticSamples):
        values = batch_outputs(network, observations)[:, 0]
        if samples.twins is not None:
            values -= samples.twin_weights * batch_outputs(network, samples.twins)[:, 0]
        return CriticBatch(**common, values=values, targets=samples.targets)
    new = distribution(network, observations, plan.choices, samples.masks)
    log_ratio = new.log_prob(samples.raw_actions) - samples.old_log_probs
    return ActorBatch(
        **common,
        actions=samples.raw_actions,
        advantages=samples.advantages,
        old=samples.old,
        new=new,
        log_ratio=log_ratio,
        global_policy=distribution(received, observations, plan.choices, samples.masks),
        beta=context.beta,
        entropy_bonus=plan.loss.entropy_bonus * context.entropy_share,
    )


def _observations_in(samples: ActorSamples | CriticSamples) -> Any:
    inputs = samples.observations
    return inputs.observations if isinstance(inputs, Sequences) else inputs
