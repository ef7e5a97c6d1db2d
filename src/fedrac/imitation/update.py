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
from fedrac.learners.protocol import ClientRound, Exchange, Fit, LocalUpdate, Steering
from fedrac.models.networks import BoundNetwork, Layout
from fedrac.models.passes import batch_outputs
from fedrac.rollouts.trajectory import Rollout, Trajectory

BATCH_SIZE = 512
MAX_GRADIENT_NORM = 10.0
UNSEEN = 13  # one step in so many tests the actor: a prime, so as to fall in step with no cycle
HELD_BACK = 0.1  # the last part of a log tests it, as a neighbouring step would flatter the fit
LONGEST_SEQUENCE = 4096  # of a minibatch with memory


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
        self.learner = imitation.pupil
        self.choices = imitation.choices
        self.rollout = rollout = this_round.rollout
        self._round = this_round
        steps = rollout.steps
        actions = imitation.actions
        if self.choices:
            targets = _chances(self.choices, rollout, imitation.exploration)
        else:
            targets = (steps.raw_actions - actions.mean) / np.sqrt(actions.variance)
        rows = np.arange(len(steps.rewards))
        if imitation.config.federation.start == "logs":
            is_seen = rows < (1 - HELD_BACK) * len(rows)
        else:
            is_seen = (rows + 1) % UNSEEN > 0
        self._seen = rows[is_seen]
        self._unseen = rows[~is_seen]
        returns = returns_to_go(steps, imitation.config.ppo.gamma)
        twins = rows
        weight = 0.0
        if rollout.twins is not None:
            twins = rollout.twins
            weight = twin_weight(returns, rollout.twins)
        returns = returns - weight * returns[twins]
        seen = _inputs(self.learner, rollout)
        paired = None if rollout.twins is None else rows_of(seen, twins)
        self._size = float(np.sqrt(np.mean(returns**2))) or 1.0
        weights = np.full(len(rows), weight)
        counts = is_seen.astype(np.float32)
        self._examples = Examples(seen, targets, rollout.masks, returns, paired, weights, counts)

    def fit(
        self,
        network: str,
        start: np.ndarray,
        teachers: Arrays,
        steering: Steering,
        exchange: Exchange,
    ) -> Fit:
        """Return the network less its gradient on one minibatch. The server scales the step."""
        rng = self._round._replace(number=exchange.number).rng("imitation")
        layout = getattr(self.learner, network)
        if layout.network.has_memory:
            rows = self._sequence(rng)
        else:
            rows = rng.choice(self._seen, BATCH_SIZE)
        batch = rows_of(self._examples, rows)
        fitted = _step(network, layout, self.choices, start, batch, self._size)
        is_measured = network == "actor" and exchange.last
        return np.asarray(fitted), {"imitation_error": self._error(start)} if is_measured else {}

    def _sequence(self, rng: np.random.Generator) -> np.ndarray:
        """Return consecutive rows, all of them if they are few. An integral needs all its past."""
        resets = self.rollout.steps.resets
        if len(resets) <= LONGEST_SEQUENCE:
            return np.arange(len(resets))
        beginnings = np.flatnonzero(resets[self._seen])
        is_unbroken = len(beginnings) * LONGEST_SEQUENCE < len(self._seen)
        first = rng.choice(len(self._seen) if is_unbroken else beginnings)
        return np.take(self._seen, first + np.arange(LONGEST_SEQUENCE), mode="wrap")

    def _error(self, actor: np.ndarray) -> float:
        """Return the share of unseen steps with another choice, or the variance left unexplained.

        One bad part spoils an action, so the parts that are easy to imitate do not dilute it.
        """
        rows = self._unseen if len(self._unseen) else self._seen
        masks = self.rollout.masks
        seen = self._examples.observations
        layout = self.learner.actor
        if isinstance(seen, np.ndarray):  # in NumPy, as each log's length would need a compile
            outputs = layout.unpack(actor)(seen[rows].astype(np.float32))
        else:
            outputs = np.asarray(_outputs(layout, actor, seen))[rows]
        if not self.choices:
            targets = self._examples.actions[rows]
            return float(np.mean((outputs[:, : targets.shape[1]] - targets) ** 2, axis=0).max())
        outputs = masked(outputs, None if masks is None else masks[rows])
        chosen = outputs[:, option_grid(self.choices)[0]].argmax(-1)
        return float((chosen != self.rollout.steps.raw_actions[rows]).any(-1).mean())


def _inputs(learner: Any, rollout: Rollout) -> Any:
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
    return jax.device_get(with_states(sequence, states_after))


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
    size: float,
) -> jax.Array:
    outputs_of = partial(batch_outputs, is_one_sequence=True)

    def actor_loss(network: BoundNetwork, batch: Examples) -> jax.Array:
        outputs = outputs_of(network, batch.observations)
        if choices:
            policy: Any = distribution_of(outputs, network.log_std, choices, batch.masks)
            errors = -(batch.actions * policy.log_probs).sum(-1)
        else:
            means = outputs[:, : batch.actions.shape[1]]
            errors = (means - batch.actions) ** 2  # of a rule that chatters, its average
        return jnp.average(errors.mean(-1), weights=batch.counts)

    def critic_loss(network: BoundNetwork, batch: Examples) -> jax.Array:
        errors = outputs_of(network, batch.observations)[:, 0] - batch.returns
        if batch.twins is not None:
            errors -= batch.twin_weights * outputs_of(network, batch.twins)[:, 0]
        return jnp.mean((errors / size) ** 2)

    loss = actor_loss if name == "actor" else critic_loss
    sgd = make_optimizer("sgd", MAX_GRADIENT_NORM)
    descent = Descent(jnp.arange(len(examples.counts))[None], 1.0, Steering())
    return descend(loss, start, examples, descent, sgd, layout.unpack)
