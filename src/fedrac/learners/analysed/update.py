"""Fit the analysed learner's critic (eq. 7) and actor (eq. 6) to one rollout.

Both are least squares, solved by projected gradient descent or, for a table, exactly.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from fedrac.core.arrays import Arrays
from fedrac.core.errors import BadInput
from fedrac.core.spaces.actions import softmax
from fedrac.learners.advantages import explained_variance, generalised_advantages
from fedrac.learners.analysed import schedules
from fedrac.learners.analysed.functions import Function, Tabular, project
from fedrac.learners.analysed.learner import AnalysedLearner
from fedrac.learners.descent import Descent, descend, make_optimizer, minibatches
from fedrac.learners.distributions import divergences
from fedrac.learners.protocol import (
    ClientRound,
    Exchange,
    Fit,
    LocalUpdate,
    Steering,
)
from fedrac.models.perceptron import forward


class Problem(NamedTuple):
    """Minimise the mean of (probe · f(input) − target)². A one-hot probe picks an action."""

    inputs: Any  # [samples, size]
    probes: Any  # [samples, outputs]
    targets: Any  # [samples]


def improved_logits(logits: np.ndarray, action_values: np.ndarray, beta: float) -> np.ndarray:
    """Return eq. 6's target, with Q/β for the printed β·Q. Its softmax maximises eq. 5.

    Taking off the policy's mean of Q changes no probability, and leaves less for a network to fit.
    """
    mean = (softmax(logits) * action_values).sum(-1, keepdims=True)
    return logits + (action_values - mean) / beta


class AnalysedUpdate(LocalUpdate):
    """One client's round under the analysed learner, which has a single exchange."""

    def __init__(self, learner: AnalysedLearner, this_round: ClientRound) -> None:
        self.learner = learner
        self.config = learner.config
        self.received = this_round.received
        self.steps = this_round.rollout.steps
        self.mdp = this_round.rollout.mdp
        self.round = this_round.number
        self.rngs = {network: this_round.rng(f"{network} shuffles") for network in learner.layouts}
        self.policy = learner.acting_network(self.received["actor"], self.round - 1)

    def fit(
        self,
        network: str,
        start: np.ndarray,
        teachers: Arrays,
        steering: Steering,
        exchange: Exchange,
    ) -> Fit:
        if network == "critic":
            return self._fit_critic(start, steering)
        return self._fit_actor(start, teachers["critic"], steering)

    def _fit_critic(self, received: np.ndarray, steering: Steering) -> Fit:
        """Fit the critic to the round's steps, as in eq. 7."""
        function = self.learner.critic
        rng = self.rngs["critic"]
        analysis = self.config.analysis
        metrics = {}
        if analysis.critic == "exact":
            critic = settle(received, self._exact_action_values(), steering)
        else:
            problem, metrics["explained_variance"] = self._evaluation_problem()
            if isinstance(function, Tabular):
                critic = settle(received, sample_means(received, problem), steering)
            else:
                critic, metrics["critic_loss"] = self._descend("critic", problem, steering)
        if analysis.critic_noise:
            critic = critic + analysis.critic_noise * rng.standard_normal(critic.size, np.float32)
            if not isinstance(function, Tabular):
                critic = project(critic, function.initial, np.float32(analysis.radius))
        return critic, metrics

    def _fit_actor(self, start: np.ndarray, critic: np.ndarray, steering: Steering) -> Fit:
        """Fit the actor as in eq. 6. The schedule sets the penalty."""
        observations = self.steps.observations
        raw_actions = self.steps.raw_actions
        if isinstance(self.learner.actor, Tabular):
            states = np.eye(observations.shape[1], dtype=np.float32)
            actor = settle(start, self._softmax_targets(critic, states), steering)
        elif self.learner.softmax:
            taken = self._taken()
            targets = (taken * self._softmax_targets(critic, observations)).sum(-1)
            actor, _ = self._descend("actor", Problem(observations, taken, targets), steering)
        else:
            actor, _ = self._descend("actor", self._gaussian_problem(critic, raw_actions), steering)
        new = self.learner.acting_network(actor, self.round)
        kl = divergences(self.policy, new, observations, self.learner.actions.choices)
        return actor, {"kl": float(np.mean(np.asarray(kl)))}

    def _exact_action_values(self) -> np.ndarray:
        if self.mdp is None:
            raise BadInput('analysis.critic = "exact" needs a problem from fedrac.envs.tabular.')
        logits = forward(self.policy.layers, np.eye(len(self.mdp.start), dtype=np.float32))
        return self.mdp.action_values(softmax(logits), self.config.ppo.gamma)

    def _evaluation_problem(self) -> tuple[Problem, float]:
        """Return eq. 7, with λ-returns from the received critic standing in for the true Q."""
        steps = self.steps
        ppo = self.config.ppo
        values, next_values = map(self._state_values, (steps.observations, steps.next_observations))
        targets = values + generalised_advantages(
            steps, values, next_values, ppo.gamma, ppo.critic_lambda
        )
        inputs = self.learner.critic_inputs(steps.observations, steps.raw_actions)
        probes = self._taken() if self.learner.softmax else np.ones((len(inputs), 1), np.float32)
        return Problem(inputs, probes, targets), explained_variance(values, targets)

    def _state_values(self, observations: np.ndarray) -> np.ndarray:
        """Return the received Q's mean under a softmax, or its value at a Gaussian's mean."""
        outputs = forward(self.policy.layers, observations)
        action_values = self.learner.values(self.received["critic"], observations, outputs)
        return (action_values * (softmax(outputs) if self.learner.softmax else 1)).sum(-1)

    def _softmax_targets(self, critic: np.ndarray, observations: np.ndarray) -> np.ndarray:
        """Return τₜ₊₁ · (Q/β + fₜ/τₜ), for every action."""
        logits = forward(self.policy.layers, observations)
        action_values = self.learner.values(critic, observations, logits)
        improved = improved_logits(logits, action_values, schedules.penalty(self.config))
        return improved / schedules.inverse_temperature(self.config, self.round)

    def _gaussian_problem(self, critic: np.ndarray, raw_actions: np.ndarray) -> Problem:
        """Return eq. 6 at each drawn action, less eq. 6 at its mirror image about the old mean.

        The difference cancels the unknown normaliser, and leaves what is linear in the new mean:
        2(a − fₜ) · (f − fₜ) / σₜ₊₁² = (Q(a) − Q(2fₜ − a)) / β.
        """
        observations = self.steps.observations
        mean = forward(self.policy.layers, observations)
        old_std, new_std = (schedules.width(self.config, t) for t in (self.round - 1, self.round))
        there, mirrored = (
            self.learner.values(critic, observations, a)[:, 0]
            for a in (raw_actions, 2 * mean - raw_actions)
        )
        probes = (raw_actions - mean) / old_std
        shift = (there - mirrored) / schedules.penalty(self.config) * new_std**2 / (2 * old_std)
        return Problem(observations, probes, (probes * mean).sum(-1) + shift)

    def _taken(self) -> np.ndarray:
        return np.eye(self.learner.actions.outputs, dtype=np.float32)[self.steps.raw_actions[:, 0]]

    def _descend(
        self, network: str, problem: Problem, steering: Steering
    ) -> tuple[np.ndarray, float]:
        ppo = self.config.ppo
        batches = minibatches(
            self.rngs[network], len(problem.targets), ppo.batch_size, ppo.of(network, "epochs")
        )
        weights, error = projected_descent(
            (ppo.of(network, "optimizer"), ppo.max_gradient_norm),
            getattr(self.learner, network),
            self.received[network],
            problem,
            Descent(batches, ppo.rate(network, self.round), steering),
            self.config.analysis.radius,
        )
        return np.asarray(weights), float(error)


def squared_error(function: Function, weights: Any, problem: Problem) -> Any:
    outputs = forward(function.layers(weights), problem.inputs, jax.nn.relu)
    return (((problem.probes * outputs).sum(-1) - problem.targets) ** 2).mean()


@partial(jax.jit, static_argnums=0)
def projected_descent(
    optimizer: tuple[str, float],
    function: Function,
    received: jax.Array,
    problem: Problem,
    descent: Descent,
    radius: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Fit `function` to `problem` within a ball, and return the weights and their error."""
    loss = partial(squared_error, function)
    optimizer = make_optimizer(*optimizer)
    in_ball = partial(project, centre=function.initial, radius=radius)
    fitted = descend(loss, received, problem, descent, optimizer, project=in_ball)
    return fitted, loss(fitted, problem)


def sample_means(received: np.ndarray, problem: Problem) -> np.ndarray:
    """Return a table's least squares fit to one-hot inputs and probes. Unvisited entries stay."""
    counts = (problem.inputs.T @ problem.probes).ravel()
    totals = (problem.inputs.T @ (problem.probes * problem.targets[:, None])).ravel()
    return np.where(counts > 0, totals / counts.clip(1), received)


def settle(received: np.ndarray, target: np.ndarray, steering: Steering) -> np.ndarray:
    """Return where descent on ½‖w − target‖² ends, once the strategy has bent it."""
    proximal = steering.proximal or 0
    correction = 0 if steering.correction is None else steering.correction
    return ((target.ravel() + proximal * received - correction) / (1 + proximal)).astype(np.float32)
