"""Fit the critic and the actor to one rollout. The caller says which critic teaches the actor."""

from functools import cached_property
from typing import Any, cast

import jax
import numpy as np

from fedrac.core.arrays import Arrays
from fedrac.core.plugins import blaming
from fedrac.core.spaces.actions import BoxActions, MixedActions
from fedrac.learners.advantages import (
    correlation,
    explained_variance,
    generalised_advantages,
    less_luck,
    standardised,
    twin_weight,
)
from fedrac.learners.inputs import next_observations_of, rows_of
from fedrac.learners.ppo import fits
from fedrac.learners.ppo.fits import Engine
from fedrac.learners.ppo.fitter import Fitter
from fedrac.learners.ppo.learner import PPOLearner
from fedrac.learners.ppo.losses import Loss, loss_of
from fedrac.learners.ppo.pacing import BETA_FACTOR, braked_beta, shortened, stake
from fedrac.learners.ppo.recurrent import RecurrentEngine
from fedrac.learners.ppo.search import is_last_resort, persistence_in
from fedrac.learners.protocol import (
    MOST_STD,
    ClientRound,
    Exchange,
    Fit,
    LocalUpdate,
    Steering,
)
from fedrac.rollouts.trajectory import Rollout

FEWEST_EXCHANGES = 4  # for the start of the last one to show how far the round has come
MOST_EXCESS = 2  # in halves of an action's range

Values = tuple[np.ndarray, np.ndarray]  # of each step's observation, and of its next one


class PPOUpdate(LocalUpdate):
    """One client's round of PPO.

    In every exchange, the critic's targets come from the received critic. The ratio and the KL are
    against the received actor, which collected the steps.
    """

    def __init__(self, learner: PPOLearner, this_round: ClientRound) -> None:
        self.learner = learner
        self.settings = learner.settings
        self.round = this_round
        self.received = this_round.received
        self.steps = this_round.rollout.steps
        self._masks = this_round.rollout.masks
        self._twins = this_round.rollout.twins
        self._loss = loss_of(learner.config)
        self._loss_state = self._stored_loss_state()
        pixels = jax.device_put(this_round.rollout.pixels)  # once, for both networks
        rollout = this_round.rollout._replace(pixels=pixels)
        self._engines = {name: self._engine(name, rollout) for name in ("actor", "critic")}
        self._received_values = self._values(self.received["critic"])
        self._received_advantages = self._advantages(self._received_values)
        # Exchanges with the same critic share the actor's samples.
        self._teacher: np.ndarray | None = None

    def fit(
        self,
        network: str,
        start: np.ndarray,
        teachers: Arrays,
        steering: Steering,
        exchange: Exchange,
    ) -> Fit:
        if network == "critic":
            return self.fit_critic(start, steering, exchange)
        return self.fit_actor(start, teachers["critic"], steering, exchange)

    def fit_critic(self, start: np.ndarray, steering: Steering, exchange: Exchange) -> Fit:
        """Fit the critic to the λ-returns."""
        critic, metrics = self._critic_fitter(start, self._critic_samples, steering, exchange)
        if exchange.last:
            values, _ = self._received_values
            metrics["explained_variance"] = explained_variance(values, self._targets)
            new_advantages = self.advantages_by(critic)
            metrics["advantage_correlation"] = correlation(
                self._received_advantages, new_advantages
            )
        return critic, metrics

    def fit_actor(
        self, start: np.ndarray, critic: np.ndarray, steering: Steering, exchange: Exchange
    ) -> Fit:
        """Fit the actor to the advantages that `critic` gives."""
        if self._teacher is not critic:
            self._teacher = critic
            self._taught = self._actor_samples(critic)
        samples, measured = self._taught
        if self.settings.adaptive:
            actor, metrics = self._paced_fit(start, samples, steering, exchange)
        else:
            actor, metrics = self._actor_fitter(start, samples, steering, exchange)
        if most_std := self.round.hyperparameters.get(MOST_STD):
            actor = self._with_noise_up_to(most_std, actor)
        self._fitted_actor = actor
        return actor, metrics | measured if exchange.last else {}

    def client_state(self) -> Arrays:
        """Return the state that a user's loss keeps. PPO's own has none."""
        if not self._loss_state:
            return {}
        samples, _ = self._taught
        return self._actor_fitter.next_loss_state(self._fitted_actor, samples)

    def _with_noise_up_to(self, most_std: float, actor: np.ndarray) -> np.ndarray:
        """Return `actor` with no more noise than that, or than it was received with."""
        span = self.learner.actor.parts["log_std"].span
        most = np.maximum(np.log(most_std), self.received["actor"][span])
        narrowed = actor.copy()
        narrowed[span] = np.minimum(actor[span], most)
        return narrowed

    def _stored_loss_state(self) -> Arrays:
        with blaming(f"The loss {type(self._loss).__name__}: initial_state()"):
            initial = {name: np.asarray(x) for name, x in self._loss.initial_state().items()}
        return {name: self.round.client_state.get(name, x) for name, x in initial.items()}

    def _paced_fit(
        self, start: np.ndarray, samples: fits.ActorSamples, steering: Steering, exchange: Exchange
    ) -> Fit:
        """Fit the actor as the adaptive learner does: by its stake, and never too far."""
        fitter = self._actor_fitter
        target = self.settings.kl_target_in(self.round.number)
        shared = {}
        if exchange.number:
            moved = fitter.measure(start, samples)["kl"]
            fitter.beta = braked_beta(fitter.first_beta, moved, target)
            if exchange.total >= FEWEST_EXCHANGES:
                shared["shared_kl"] = moved
        fitted = fitter.descend(start, samples, steering, exchange, self._stake)
        metrics = fitter.measure(fitted, samples)
        actor = shortened(self.received["actor"], fitted, metrics["kl"], target)
        if exchange.last and actor is not fitted:
            metrics = fitter.measure(actor, samples)
        return actor, metrics | shared

    @property
    def _stake(self) -> float:
        _, measured = self._taught
        fleets = self.round.hyperparameters.get("advantage_scale")
        if fleets and "advantage_rms" in measured and self.settings.optimizer == "adam":
            return stake(measured["advantage_rms"], fleets)
        return 1.0

    @cached_property
    def _critic_fitter(self) -> Fitter:
        return Fitter(self._engines["critic"], self.settings, self.round, self._loss_state)

    @cached_property
    def _actor_fitter(self) -> Fitter:
        return Fitter(self._engines["actor"], self.settings, self.round, self._loss_state)

    def _engine(self, network: str, rollout: Rollout) -> Engine:
        learner = self.learner
        ppo = self.settings
        plan = fits.FitPlan(
            network,
            getattr(learner, network),
            self._loss,
            ppo.of(network, "optimizer"),
            ppo.max_gradient_norm,
            learner.choices,
        )
        if plan.layout.network.has_memory:
            return RecurrentEngine(plan, rollout, learner.spaces.actions, self.received[network])
        is_paired = network == "critic" and self._twins is not None
        if ppo.fused and not is_paired:
            from fedrac.learners.ppo.fused import FusedEngine  # imports llvmlite

            if FusedEngine.covers(plan):
                return FusedEngine(plan, rollout)
        return Engine(plan, rollout)

    def _actor_samples(self, critic: np.ndarray) -> tuple[fits.ActorSamples, dict[str, float]]:
        advantages = self._actors_advantages(critic)
        advantages = less_luck(advantages, self._twins)  # without ppo.twins, it changes nothing
        advantages, measured = self._scaled(advantages)
        if self.settings.adaptive and self.learner.actor.stds:
            advantages = advantages + self._pull_into_bounds()
        if factor := self.round.hyperparameters.get(BETA_FACTOR):
            measured[BETA_FACTOR] = factor
        if self.settings.search:
            measured |= persistence_in(self.steps)
        if (imposed := self.round.rollout.imposed) is not None:
            advantages = np.where(imposed, 0, advantages)  # the policy had no say in those steps
        drawn = self._engines["actor"].inputs, self.steps.raw_actions, advantages.astype(np.float32)
        return fits.ActorSamples(
            *drawn, *self._old_policy, self._masks, self._transitions
        ), measured

    def _actors_advantages(self, critic: np.ndarray) -> np.ndarray:
        return self.advantages_by(critic)

    def _pull_into_bounds(self) -> np.ndarray:
        """Return a bonus for each action's noise that led back from a mean past the bounds.

        Out there every draw is clipped to the same action, so nothing else could bring it back.
        """
        old, _ = self._old_policy
        means = np.asarray(old.numbers.mean if self.learner.choices else old.mean)
        noise = self.steps.raw_actions[:, : means.shape[1]] - means
        bounded = cast(BoxActions | MixedActions, self.learner.spaces.actions).bounded
        excess = np.where(bounded, means - means.clip(-1, 1), 0).clip(-MOST_EXCESS, MOST_EXCESS)
        return -(excess * noise).sum(1)

    def _scaled(self, advantages: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
        """Return the advantages on the scale that the loss takes, and any metric of their size."""
        config = self.learner.config
        if self.settings.adaptive:
            advantages = advantages - advantages.mean() if self._tells_anything else 0 * advantages
        if not self.settings.standardises:
            return advantages, {}
        if not config.is_coordinated:
            return standardised(advantages), {}
        own = float(np.sqrt(np.mean(advantages**2)))
        scale = self.round.hyperparameters.get("advantage_scale") or own
        if self.settings.adaptive or config.federation.start != "random":
            scale = max(scale, own / 2)  # after a calm round, one surprise would be vast
        return advantages / (scale + 1e-8), {"advantage_rms": own}

    @property
    def _tells_anything(self) -> bool:
        """Return whether the actor should learn from this rollout.

        Where every step earns the same and none ends an episode, the advantages are only the
        critic's guesses. Following those would soon end all exploration, so it is a last resort.
        """
        if np.ptp(self.steps.rewards) or self.steps.terminated.any():
            return True
        return is_last_resort(self.round.hyperparameters, self.round.number)

    @cached_property
    def _targets(self) -> np.ndarray:
        """Return the λ-returns under the received critic, which are the same in every order."""
        values = self._received_values
        ppo = self.settings
        errors = generalised_advantages(self.steps, *values, ppo.gamma, ppo.critic_lambda)
        return (values[0] + errors).astype(np.float32)

    @cached_property
    def _critic_samples(self) -> fits.CriticSamples:
        observations = self._engines["critic"].inputs
        targets = self._targets
        twins = self._twins
        if twins is None:
            return fits.CriticSamples(observations, targets, transitions=self._transitions)
        weights = np.full_like(targets, twin_weight(targets - self._received_values[0], twins))
        paired = targets - weights * targets[twins], rows_of(observations, twins), weights
        samples = fits.CriticSamples(observations, *jax.device_put(paired))
        return samples._replace(transitions=self._transitions)

    @cached_property
    def _transitions(self) -> fits.Transitions:
        if type(self._loss) is Loss:
            return fits.Transitions()
        steps = self.steps
        following = next_observations_of(self.round.rollout, np.arange(len(steps.rewards)))
        ends = steps.terminated, steps.truncated
        return jax.device_put(fits.Transitions(steps.rewards, following, *ends))

    @cached_property
    def _old_policy(self) -> tuple[Any, Any]:
        return self._engines["actor"].old_policy(self.received["actor"], self._masks)

    def advantages_by(self, critic: np.ndarray) -> np.ndarray:
        """Return each step's advantage under `critic`."""
        is_received = critic is self.received["critic"]
        return self._received_advantages if is_received else self._advantages(self._values(critic))

    def _advantages(self, values: Values) -> np.ndarray:
        ppo = self.settings
        return generalised_advantages(self.steps, *values, ppo.gamma, ppo.gae_lambda)

    def _values(self, critic: np.ndarray) -> Values:
        steps = self.steps
        values = self._engines["critic"].values(critic)
        # Within an episode, a step's next observation is the next step's own.
        next_values = np.roll(values, -1)
        ends = steps.ends
        next_values[ends] = self._engines["critic"].values_after(critic, ends)
        return values, next_values
