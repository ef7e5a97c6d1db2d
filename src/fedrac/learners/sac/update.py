"""One client's round of SAC: add the new steps to its buffer, and learn from all that it holds."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import cast

import jax
import numpy as np

from fedrac.core.arrays import Arrays, prefixed, under
from fedrac.core.spaces.actions import BoxActions
from fedrac.learners.limits import MULTIPLIER, Multipliers, has_multipliers, spread
from fedrac.learners.protocol import STEP_SCALE, ClientRound, Exchange, Fit, LocalUpdate, Steering
from fedrac.learners.sac import cautious, fits
from fedrac.learners.sac.buffer import Buffer
from fedrac.learners.sac.critics import LOG_TEMPERATURE
from fedrac.learners.sac.learner import SACLearner

BUFFER = "buffer"  # its place in the client's state
USUAL_REWARD = 0.1  # the root mean square to which rewards are scaled
MOST_REPEATS = 32  # of `sac.updates`, for a rollout that is as many times the usual length
STEPS_FOR_A_NUMBER = 25  # in a step, before learning begins. With fewer, the actor runs wild
MOST_OWN = 0.75  # the share of a minibatch that comes from the buffer, beside a log
OWN_STEPS = 300  # in the buffer, when it reaches that share

# After an imitation:
WAITING_STEPS = 100  # of the client's own, from which the critics learn before the actor moves
RECENT_STEPS = 200  # the actor is fitted where it has lately been, and not where the log was
FULL_RATE_NOISE = 0.7  # with less noise, the actor's rate is cut in proportion
UPDATES_SHARE = 0.5  # of `sac.updates`
TAU_SHARE = 1 / 3  # of `sac.tau`. The actor follows the target critics, which must be smooth
MOST_REACH = 4.0

Draw = Callable[[np.random.Generator, int], Buffer]  # gives so many random steps


class SACUpdate(LocalUpdate):
    """Fits the actor and the critics together, since each learns from the other as it goes."""

    def __init__(self, learner: SACLearner, this_round: ClientRound) -> None:
        assert this_round.raw
        self.learner = learner
        self.settings = learner.settings
        self.round = this_round
        self._raw = this_round.raw
        self._bounded = cast(BoxActions, learner.spaces.actions).bounded
        self._is_cautious = STEP_SCALE in this_round.hyperparameters
        limits = np.where(self._bounded, 1, np.inf)
        stored = under(BUFFER, dict(this_round.client_state))
        config = learner.config
        if stored and not has_multipliers(config, this_round.client_state):
            stored["costs"] = np.full((len(stored["rewards"]), len(learner.cost_critics)), np.nan)
        self.buffer = Buffer.of(self._raw.rollout, limits).after(stored, self.settings.buffer)
        self._log = self._raw.log and Buffer.of(self._raw.log, limits)
        self._steps = cautious if self._is_cautious else fits
        before = Multipliers.of(config, this_round.client_state, this_round.controllers_episodes)
        self._multipliers = before.after(config, this_round.rollout.episodes)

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
        limits = self._multipliers.to_arrays(self.learner.config)
        return prefixed(BUFFER, self.buffer.to_arrays()) | limits

    @cached_property
    def _fits(self) -> dict[str, Fit]:
        learner = self.learner
        names = "actor", "critic"
        actor, critic = (self.round.received[name] for name in names)
        held = {"buffer_steps": float(len(self.buffer.rewards))}
        has_enough = self._holds(STEPS_FOR_A_NUMBER * learner.spaces.step_size)
        if not (has_enough or self._log or self._is_cautious):
            unchanged: dict[str, Fit] = {name: (x, {}) for name, x in self.round.received.items()}
            return unchanged | {"critic": (critic, held)}
        layouts = learner.actor, learner.critic
        steerings = tuple(self.round.steering.get(name, Steering()) for name in names)
        rng = self.round.rng("replay")
        costs = self._fitted_cost_critics(rng)
        prices = tuple(zip(self._multipliers.values.tolist(), costs.values(), strict=True))
        numbers = self._numbers._replace(prices=prices)
        # The pooled learner has more steps to learn from, as has a machine that ends its episode.
        usual_steps = self.settings.steps_in(self.round.number)
        repeats = round(len(self._raw.rollout.steps.rewards) / usual_steps)
        for _ in range(min(max(repeats, 1), MOST_REPEATS)):
            batches = self._batches(rng, self._drawn)
            fitted = self._steps.fit(layouts, (actor, critic), steerings, batches, numbers)
            actor, critic, measured = jax.device_get(fitted)
        of_critics = held | {"critic_loss": float(measured["critic_loss"])}
        if not self._is_cautious:
            log_temperature = learner.critic.unpack(critic).weights[LOG_TEMPERATURE]
            of_critics["temperature"] = math.exp(log_temperature)
        of_actor = {"entropy": float(measured["entropy"])}
        if prices:
            of_actor[MULTIPLIER] = float(self._multipliers.values.max())
        of_costs: dict[str, Fit] = {name: (weights, {}) for name, weights in costs.items()}
        return of_costs | {"actor": (actor, of_actor), "critic": (critic, of_critics)}

    def _fitted_cost_critics(self, rng: np.random.Generator) -> Arrays:
        """Return each limit's critics. They learn from the buffer alone, as a log has no costs."""
        learner = self.learner
        received = self.round.received
        layouts = learner.actor, learner.critic
        fitted = {}
        for place, name in enumerate(learner.cost_critics):
            rewards = self._multipliers.as_rewards(spread(self.buffer.costs))[:, place]
            batches = self._batches(rng, self.buffer.paying(rewards).draw)
            steering = self.round.steering.get(name, Steering())
            weights = received["actor"], received[name]
            fit = fits.fit_costs(
                self._steps.actions_in, layouts, weights, steering, batches, self._numbers
            )
            fitted[name] = np.asarray(fit)
        return fitted

    @property
    def _tells_anything(self) -> bool:
        """Return False while all steps earn and cost the same, as a flawless controller's do."""
        steps = self.buffer
        return bool(np.ptp(steps.rewards) or steps.terminated.any() or np.nansum(abs(steps.costs)))

    def _holds(self, steps: int) -> bool:
        """Return whether the buffer has so many steps, or is full."""
        return len(self.buffer.rewards) >= min(steps, self.settings.buffer)

    @property
    def _numbers(self) -> fits.Numbers:
        sac = self.settings
        rate = sac.learning_rate
        tau = sac.tau
        if self._is_cautious:
            rate *= min(1, self.round.hyperparameters[STEP_SCALE] / FULL_RATE_NOISE)
            rate *= self._holds(WAITING_STEPS) and self._tells_anything
            tau *= TAU_SHARE
        # Averaged over so many clients, a step that is only luck is about one deviation long.
        federation = self.learner.config.federation
        averaged = (federation.clients_per_round or 1) if federation.mode == "federated" else 1
        reach = min(math.sqrt(averaged), MOST_REACH)
        bounded = self._bounded[:, None]
        return fits.Numbers(rate, sac.critic_learning_rate, tau, sac.target_entropy, bounded, reach)

    def _batches(self, rng: np.random.Generator, draw: Draw) -> fits.Batch:
        """Return a round's minibatches, with readings scaled by the fleet's present statistics."""
        sac = self.settings
        updates = round(UPDATES_SHARE * sac.updates) if self._is_cautious else sac.updates
        shape = max(1, updates // fits.CRITIC_STEPS), fits.CRITIC_STEPS, sac.batch_size
        count = math.prod(shape)

        def stacked(rows: np.ndarray) -> np.ndarray:
            batches = rows.astype(np.float32, copy=False).reshape(*shape, *rows.shape[1:])
            return batches.swapaxes(2, -1)

        def inputs(steps: Buffer, readings: np.ndarray) -> np.ndarray:
            return stacked(np.hstack([self._raw.normalise(readings), steps.context]))

        drawn = draw(rng, count)
        batches = fits.Batch(
            inputs(drawn, drawn.observations),
            stacked(drawn.actions),
            stacked(drawn.rewards),
            inputs(drawn, drawn.next_observations),
            stacked(sac.gamma * ~drawn.terminated),
            stacked(rng.standard_normal(drawn.actions.shape, np.float32)),
        )
        if not self._is_cautious:
            return batches
        recent = self.buffer.draw(rng, count, RECENT_STEPS)
        return batches._replace(recent_observations=inputs(recent, recent.observations))

    def _drawn(self, rng: np.random.Generator, count: int) -> Buffer:
        """Return random steps with scaled rewards. As in RLPD, a log gives a fixed share."""
        if self._log:
            own = round(count * MOST_OWN * min(1, len(self.buffer.rewards) / OWN_STEPS))
            recent = self.buffer.draw(rng, own)
            logged = self._log.draw(rng, count - own)
            both = zip(recent._replace(costs=recent.costs[:, :0]), logged, strict=True)
            order = rng.permutation(count)
            steps = Buffer(*(np.concatenate(parts)[order] for parts in both))
        else:
            steps = self.buffer.draw(rng, count)
        return steps._replace(rewards=steps.rewards * self._reward_factor)

    @property
    def _reward_factor(self) -> float:
        if not self.learner.config.ppo.normalise_rewards:
            return 1.0
        rewards = self._raw.rewards
        size = math.sqrt(rewards.mean**2 + rewards.variance)
        # A first prize comes before the fleet's statistics know of it.
        size = size or float(np.sqrt(np.mean(self.buffer.rewards.astype(np.float64) ** 2)))
        return USUAL_REWARD / size if size else 1.0
