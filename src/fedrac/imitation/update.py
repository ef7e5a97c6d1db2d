"""Fit the actor to a controller's actions, and the critic to what they earn.

A client takes a single step in each exchange. With many, it would absorb what sets it apart into
its biases, and the average would never learn to read that from the observation or the context.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedrac.core.arrays import Arrays
from fedrac.core.recurrence import accumulate
from fedrac.core.spaces.actions import masked, option_grid
from fedrac.imitation.learner import ImitationLearner
from fedrac.learners.advantages import twin_weight
from fedrac.learners.descent import Descent, descend, make_optimizer
from fedrac.learners.distributions import distribution_of
from fedrac.learners.inputs import as_sequence, observations_of, rows_of, unrolled, with_states
from fedrac.learners.ppo.learner import PPOLearner
from fedrac.learners.protocol import ClientRound, Exchange, Fit, LocalUpdate, Steering
from fedrac.models.networks import BoundNetwork, Layout
from fedrac.models.passes import batch_outputs
from fedrac.rollouts.trajectory import Rollout, Trajectory

BATCH_SIZE = 512
MAX_GRADIENT_NORM = 10.0
UNSEEN = 13  # one step in so many tests the actor: a prime, so as to fall in step with no cycle


class Examples(NamedTuple):
    """A demonstration's steps, as the two networks are fitted to them."""

    observations: Any
    actions: Any  # standardised, or for choices each option's chance: [steps, choices, options]
    masks: Any
    returns: Any  # less the twin's share
    twins: Any  # their observations, or None
    twin_weights: Any
    counts: Any  # 0 for a step that is kept to test the actor, and otherwise 1


class ImitationUpdate(LocalUpdate):
    """One client's scaled demonstration, whose raw actions are the controller's."""

    def __init__(self, imitation: ImitationLearner, this_round: ClientRound) -> None:
        self.learner = learner = imitation.ppo
        self.rollout = rollout = this_round.rollout
        self._round = this_round
        steps = rollout.steps
        actions = imitation.actions
        if learner.choices:
            self._targets = _chances(learner.choices, rollout, imitation.exploration)
        else:
            self._targets = (steps.raw_actions - actions.mean) / np.sqrt(actions.variance)
        rows = np.arange(len(steps.rewards))
        self._unseen = rows[UNSEEN - 1 :: UNSEEN]
        self._seen = rows[(rows + 1) % UNSEEN > 0]
        returns = returns_to_go(steps, learner.settings.gamma)
        twins = rows
        weight = 0.0
        if rollout.twins is not None:
            twins = rollout.twins
            weight = twin_weight(returns, rollout.twins)
        returns = returns - weight * returns[twins]
        seen = _inputs(learner, rollout)
        paired = None if rollout.twins is None else rows_of(seen, twins)
        self._size = float(np.sqrt(np.mean(returns**2))) or 1.0
        counts = np.isin(rows, self._seen).astype(np.float32)
        self._examples = jax.device_put(
            Examples(
                seen, self._targets, rollout.masks, returns, paired, weight + 0.0 * rows, counts
            )
        )

    def fit(
        self,
        network: str,
        start: np.ndarray,
        teachers: Arrays,
        steering: Steering,
        exchange: Exchange,
    ) -> Fit:
        """Return the network less its gradient on one minibatch. The server scales the step.

        With memory, the minibatch is the whole demonstration, as an integral needs all its past.
        """
        rng = self._round._replace(number=exchange.number).rng("imitation")
        rows = rng.choice(self._seen, (1, BATCH_SIZE)).astype(np.int32)
        layout = getattr(self.learner, network)
        if layout.network.has_memory:
            rows = np.arange(len(self._targets), dtype=np.int32)[None]
        descent = Descent(rows, 1.0, Steering())
        choices = self.learner.choices
        fitted = _step(network, layout, choices, start, self._examples, descent, self._size)
        is_measured = network == "actor" and exchange.last
        return np.asarray(fitted), {"imitation_error": self._error(start)} if is_measured else {}

    def _error(self, actor: np.ndarray) -> float:
        """Return the share of unseen steps with another choice, or the variance left unexplained.

        One bad part spoils an action, so the parts that are easy to imitate do not dilute it.
        """
        rows = self._unseen if len(self._unseen) else self._seen
        choices = self.learner.choices
        steps = self.rollout.steps
        masks = self.rollout.masks
        seen = self._examples.observations
        outputs = np.asarray(_outputs(self.learner.actor, actor, seen))[rows]
        if not choices:
            return float(np.mean((outputs - self._targets[rows]) ** 2, axis=0).max())
        outputs = masked(outputs, None if masks is None else masks[rows])
        chosen = outputs[:, option_grid(choices)[0]].argmax(-1)
        return float((chosen != steps.raw_actions[rows]).any(-1).mean())


def _inputs(learner: PPOLearner, rollout: Rollout) -> Any:
    """Return the demonstration as both networks take it. With memory, it is one long sequence.

    Its last actions are hidden. A copy of those would fit well, and yet steer badly.
    """
    layout = learner.critic
    if not layout.network.has_memory:
        return observations_of(rollout)
    sequence = as_sequence(rollout, learner.spaces.actions, layout, is_actor=False)
    sequence = sequence._replace(actions=np.zeros_like(sequence.actions))
    # Of these states, one long sequence reads only what no weights bear on.
    _, states_after = unrolled(layout, np.zeros(layout.size, np.float32), sequence)
    return with_states(sequence, states_after)


@partial(jax.jit, static_argnums=0)
def _outputs(layout: Layout, weights: jax.Array, observations: Any) -> jax.Array:
    return batch_outputs(layout.unpack(weights), observations, is_one_sequence=True)


def returns_to_go(steps: Trajectory, gamma: float) -> np.ndarray:
    """Discounted. An episode that is cut off is taken to go on from a state of average value."""
    carry = gamma * ~(steps.terminated | steps.truncated)
    earned, left = (
        accumulate(each[::-1], carry[::-1])[::-1]
        for each in (steps.rewards, gamma * (steps.truncated & ~steps.terminated))
    )
    return earned + left * earned.mean() / (1 - left.mean()) if left.mean() < 1 else earned


def _chances(choices: tuple[int, ...], rollout: Rollout, exploration: np.ndarray) -> np.ndarray:
    """Return each option's chance: mostly the controller's, but now and then any legal one."""
    places, legal = option_grid(choices)
    if rollout.masks is not None:
        legal = legal & rollout.masks[:, places]
    chosen = rollout.steps.raw_actions[..., None] == np.arange(places.shape[1])
    return chosen + exploration[:, None] * (legal / legal.sum(-1, keepdims=True) - chosen)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _step(
    name: str,
    layout: Layout,
    choices: tuple[int, ...],
    start: jax.Array,
    examples: Examples,
    descent: Descent,
    size: float,
) -> jax.Array:
    outputs_of = partial(batch_outputs, is_one_sequence=True)

    def actor_loss(network: BoundNetwork, batch: Examples) -> jax.Array:
        outputs = outputs_of(network, batch.observations)
        if choices:
            policy: Any = distribution_of(outputs, network.log_std, choices, batch.masks)
            errors = -(batch.actions * policy.log_probs).sum(-1)
        else:
            errors = (outputs - batch.actions) ** 2  # of a rule that chatters, its average
        return jnp.average(errors.mean(-1), weights=batch.counts)

    def critic_loss(network: BoundNetwork, batch: Examples) -> jax.Array:
        errors = outputs_of(network, batch.observations)[:, 0] - batch.returns
        if batch.twins is not None:
            errors -= batch.twin_weights * outputs_of(network, batch.twins)[:, 0]
        return jnp.mean((errors / size) ** 2)

    loss = actor_loss if name == "actor" else critic_loss
    sgd = make_optimizer("sgd", MAX_GRADIENT_NORM)
    return descend(loss, start, examples, descent, sgd, layout.unpack)
