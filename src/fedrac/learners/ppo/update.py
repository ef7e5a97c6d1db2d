"""Fit the critic and the actor to one rollout. The caller chooses the order."""

import numpy as np

from fedrac.core.arrays import Arrays
from fedrac.learners.advantages import (
    correlation,
    explained_variance,
    generalised_advantages,
    standardised,
)
from fedrac.learners.descent import Descent, minibatches
from fedrac.learners.ppo.fits import Fitted, Learner, Occasion, fit_actor, fit_critic, state_values
from fedrac.learners.ppo.losses import loss_of
from fedrac.learners.ppo.model import PPOModel
from fedrac.learners.protocol import Fit, Steering
from fedrac.rollouts.steps import Rollout


class PPOUpdate:
    """One client's round: the networks as received, and normalised steps to learn from."""

    def __init__(self, model: PPOModel, received: Arrays, rollout: Rollout, number: int) -> None:
        self.model, self.settings = model, model.settings
        self.received, self.steps, self.round = received, rollout.steps, number
        self._loss = loss_of(model.config)
        self._judged: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def fit_critic(self, steering: Steering, rng: np.random.Generator) -> Fit:
        """Regress on returns that the received critic completes, the same in every order."""
        ppo, received = self.settings, self.received["critic"]
        values, _ = self._values(received)
        targets = (values + self._advantages(received, ppo.critic_lambda)).astype(np.float32)
        learner, descent, occasion = self._plan("critic", steering, rng)
        data = self.steps.observations, targets
        critic, metrics = _on_host(fit_critic(learner, received, data, descent, occasion))
        before, after = (self._advantages(each, ppo.gae_lambda) for each in (received, critic))
        return critic, metrics | {
            "explained_variance": explained_variance(values, targets),
            "advantage_correlation": correlation(before, after),
        }

    def fit_actor(
        self, critic: np.ndarray, beta: float, steering: Steering, rng: np.random.Generator
    ) -> Fit:
        """Improve the received actor on the advantages that `critic` gives."""
        advantages = self._advantages(critic, self.settings.gae_lambda)
        if self.settings.standardises:
            advantages = standardised(advantages)
        learner, descent, occasion = self._plan("actor", steering, rng)
        data = self.steps.observations, self.steps.draws, advantages.astype(np.float32)
        return _on_host(fit_actor(learner, self.received["actor"], data, descent, occasion, beta))

    def _advantages(self, critic: np.ndarray, trace: float) -> np.ndarray:
        return generalised_advantages(self.steps, *self._values(critic), self.settings.gamma, trace)

    def _values(self, critic: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of each step's observation and of its next one. A critic judges them only once."""
        for judge, values, next_values in self._judged:
            if judge is critic:
                return values, next_values
        steps = self.steps
        values = np.asarray(state_values(self.model.critic, critic, steps.observations))
        # Within an episode, a step's next observation is the next step's own.
        next_values, ends = np.roll(values, -1), steps.terminated | steps.truncated
        last_seen = steps.next_observations[ends]
        next_values[ends] = self.model.values(critic, last_seen, steps.draws[ends])[:, 0]
        self._judged.append((critic, values, next_values))
        return values, next_values

    def _plan(
        self, network: str, steering: Steering, rng: np.random.Generator
    ) -> tuple[Learner, Descent, Occasion]:
        ppo, layout = self.settings, getattr(self.model, network)
        optimizer, epochs = ppo.of(network, "optimizer"), ppo.of(network, "epochs")
        batches = minibatches(rng, len(self.steps.rewards), ppo.batch_size, epochs)
        return (
            Learner(layout, self._loss, optimizer, ppo.max_gradient_norm, self.model.choices),
            Descent(batches, ppo.rate(network, self.round), steering),
            Occasion(self.round, rng.integers(2**32, dtype=np.uint32)),
        )


def _on_host(fitted: Fitted) -> Fit:
    weights, metrics = fitted
    return np.asarray(weights), {name: float(value) for name, value in metrics.items()}
