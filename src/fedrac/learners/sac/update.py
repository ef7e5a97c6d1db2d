"""One client's round of SAC: add the new steps to its buffer, and learn from all that it holds."""

import math
from functools import cached_property
from typing import cast

import jax
import numpy as np

from fedrac.core.arrays import Arrays, prefixed, under
from fedrac.core.spaces.actions import BoxActions
from fedrac.learners.protocol import ClientRound, Exchange, Fit, LocalUpdate, Steering
from fedrac.learners.sac import fits
from fedrac.learners.sac.buffer import Buffer, Drawn
from fedrac.learners.sac.critics import LOG_TEMPERATURE
from fedrac.learners.sac.learner import SACLearner

BUFFER = "buffer"  # its place in the client's state
USUAL_REWARD = 0.1  # the root mean square to which rewards are scaled
MOST_REPEATS = 32  # of `sac.updates`, for a rollout that is as many times the usual length


class SACUpdate(LocalUpdate):
    """Fits the actor and the critics together, since each learns from the other as it goes."""

    def __init__(self, learner: SACLearner, this_round: ClientRound) -> None:
        assert this_round.raw
        self.learner = learner
        self.settings = learner.settings
        self.round = this_round
        self._raw = this_round.raw
        self._bounded = cast(BoxActions, learner.spaces.actions).bounded
        limits = np.where(self._bounded, 1, np.inf)
        stored = under(BUFFER, dict(this_round.client_state))
        self.buffer = Buffer.of(self._raw.rollout, limits).after(stored, self.settings.buffer)

    def fit(
        self,
        network: str,
        start: np.ndarray,
        teachers: Arrays,
        steering: Steering,
        exchange: Exchange,
    ) -> Fit:
        return self._fits[network]

    def client_state(self) -> Arrays:
        return prefixed(BUFFER, self.buffer.to_arrays())

    @cached_property
    def _fits(self) -> dict[str, Fit]:
        sac = self.settings
        learner = self.learner
        names = "actor", "critic"
        actor, critic = (self.round.received[name] for name in names)
        steerings = tuple(self.round.steering.get(name, Steering()) for name in names)
        rates = sac.learning_rate, sac.critic_learning_rate
        numbers = fits.Numbers(*rates, sac.tau, sac.target_entropy, self._bounded[:, None])
        rng = self.round.rng("replay")
        # The pooled learner has more steps to learn from, as has a machine that ends its episode.
        repeats = round(len(self._raw.rollout.steps.rewards) / sac.steps_in(self.round.number))
        for _ in range(min(max(repeats, 1), MOST_REPEATS)):
            layouts = learner.actor, learner.critic
            fitted = fits.fit(layouts, (actor, critic), steerings, self._batches(rng), numbers)
            actor, critic, measured = jax.device_get(fitted)
        of_critics = {
            "critic_loss": float(measured["critic_loss"]),
            "temperature": math.exp(learner.critic.unpack(critic).weights[LOG_TEMPERATURE]),
            "buffer_steps": float(len(self.buffer.rewards)),
        }
        entropy = float(measured["entropy"])
        return {"actor": (actor, {"entropy": entropy}), "critic": (critic, of_critics)}

    def _batches(self, rng: np.random.Generator) -> fits.Batch:
        """Return minibatches for `sac.updates` steps, scaled by the fleet's present statistics."""
        sac = self.settings
        shape = sac.updates // fits.CRITIC_STEPS, fits.CRITIC_STEPS, sac.batch_size
        drawn = self.buffer.draw(rng, math.prod(shape), sac.lookahead, sac.gamma)
        noise = rng.standard_normal(drawn.actions.shape, np.float32)

        def stacked(rows: np.ndarray) -> np.ndarray:
            batches = rows.astype(np.float32, copy=False).reshape(*shape, *rows.shape[1:])
            return batches.swapaxes(2, -1)

        return fits.Batch(*map(stacked, (*self._scaled(drawn), noise)))

    def _scaled(self, drawn: Drawn) -> tuple[np.ndarray, ...]:
        before, later = (
            np.hstack([self._raw.normalise(readings), drawn.context])
            for readings in (drawn.observations, drawn.later_observations)
        )
        return before, drawn.actions, drawn.rewards * self._reward_factor, later, drawn.discounts

    @property
    def _reward_factor(self) -> float:
        if not self.learner.config.ppo.normalise_rewards:
            return 1.0
        rewards = self._raw.rewards
        size = math.sqrt(rewards.mean**2 + rewards.variance)
        # A first prize comes before the fleet's statistics know of it.
        size = size or float(np.sqrt(np.mean(self.buffer.rewards.astype(np.float64) ** 2)))
        return USUAL_REWARD / size if size else 1.0
