"""Fit one network with the kernel. It agrees with `fits.Engine` to rounding."""

import math
from typing import Any

import numpy as np

from fedrac.learners.descent import Descent
from fedrac.learners.distributions import Distribution, distribution_of
from fedrac.learners.ppo import fits
from fedrac.learners.ppo.losses import Loss
from fedrac.models import kernel
from fedrac.models.perceptron import Perceptron
from fedrac.rollouts.trajectory import Rollout

MOST_UNITS = 400  # in a layer. Wider ones outgrow the caches, and XLA is then as fast
MOST_OUTPUTS = 32  # each has instructions of its own


class FusedEngine(fits.Engine):
    """An Engine on the kernel, with NumPy for what little is left."""

    @staticmethod
    def covers(plan: fits.FitPlan) -> bool:
        """Return whether it is a small perceptron, with one kind of action and PPO's loss."""
        if not isinstance(plan.layout.network, Perceptron):
            return False
        widths = plan.layout.network.widths
        is_small = max(widths) <= MOST_UNITS and widths[-1] <= MOST_OUTPUTS
        is_mixed = plan.choices and plan.layout.stds
        return is_small and not is_mixed and type(plan.loss) is Loss

    def __init__(self, plan: fits.FitPlan, rollout: Rollout) -> None:
        super().__init__(plan, rollout)
        assert isinstance(plan.layout.network, Perceptron)
        self._perceptron = plan.layout.network
        self.inputs = rollout.steps.observations
        self._samples: Any = None  # exchanges share them, and what is made of them
        self._valued: tuple[Any, Any] = None, None

    def values(self, critic: np.ndarray) -> np.ndarray:
        if self._valued[0] is not critic:
            self._valued = critic, self._outputs(critic)[:, 0]
        return self._valued[1]

    def old_policy(self, actor: np.ndarray, masks: Any) -> tuple[Any, Any]:
        old = self._policy(actor, masks)
        return old, old.log_prob(self.steps.raw_actions)

    def fit(
        self, start: np.ndarray, samples: Any, descent: Descent, context: fits.LossContext
    ) -> np.ndarray:
        batches, learning_rate, (proximal, correction), anchor = descent
        plan = self.plan
        if samples is not self._samples:
            self._samples = samples
            self._table = _table(plan, samples, batches.shape[1])
            self._shape = _shape(plan, self._perceptron, self._table, batches.shape[1])
            self._decay = _decay(plan)
        loss = plan.loss
        limits = plan.max_gradient_norm, loss.clip_range, math.log(loss.max_ratio)
        bonus = loss.entropy_bonus * context.entropy_share
        numbers = kernel.Numbers(learning_rate, proximal or 0, context.beta, bonus, *limits)
        anchor = start if anchor is None else anchor
        vectors = start, anchor, self._decay, 0 if correction is None else correction
        return kernel.fit(self._shape, self._table, batches, numbers, *vectors)

    def measure(
        self, fitted: np.ndarray, samples: Any, context: fits.LossContext
    ) -> dict[str, Any]:
        if isinstance(samples, fits.CriticSamples):
            return {"critic_loss": np.mean((self.values(fitted) - samples.targets) ** 2)}
        new = self._policy(fitted, samples.masks)
        return {"kl": samples.old.kl(new).mean(), "entropy": new.entropy().mean()}

    def _outputs(self, weights: np.ndarray) -> np.ndarray:
        return kernel.outputs(self._perceptron, weights, self.inputs)

    def _policy(self, actor: np.ndarray, masks: Any) -> Distribution:
        log_std = self.plan.layout.unpack(actor).log_std
        return distribution_of(self._outputs(actor), log_std, self.plan.choices, masks)


def _shape(
    plan: fits.FitPlan, perceptron: Perceptron, table: np.ndarray, batch_size: int
) -> kernel.Shape:
    chunk = next((n for n in (128, 64, 32) if -batch_size % n <= batch_size / 4), kernel.LINE)
    objective = plan.loss.objective if plan.network == "actor" else "critic"
    network = perceptron.widths, perceptron.activation, table.shape[1]
    return kernel.Shape(*network, chunk, objective, plan.choices, plan.optimizer)


def _decay(plan: fits.FitPlan) -> np.ndarray:
    """Return the factors that turn the weights into the gradient of the critic's penalty."""
    flat = np.zeros(plan.layout.size, np.float32)
    if plan.network == "critic":
        for weights, _ in plan.layout.unpack(flat).layers:
            weights[:] = 2 * plan.loss.critic_l2
    return flat


def _table(plan: fits.FitPlan, samples: Any, batch_size: int) -> np.ndarray:
    """Return the samples as the table that `kernel.fit` describes."""
    count = len(samples.observations)
    if isinstance(samples, fits.CriticSamples):
        fields = [samples.targets]
    elif not plan.choices:
        fields = [samples.advantages, samples.old_log_probs, samples.raw_actions, *samples.old]
    else:
        sizes = list(enumerate(plan.choices))
        old = np.exp(samples.old.log_probs)
        fields = [samples.advantages, samples.old_log_probs]
        fields += [samples.raw_actions[:, [choice]] == np.arange(size) for choice, size in sizes]
        fields += [old[:, choice, :size] for choice, size in sizes]
        fields += [np.ones((count, sum(plan.choices))) if samples.masks is None else samples.masks]
    parts = [samples.observations, np.full(count, 1 / batch_size), *fields]
    columns = [np.asarray(part).reshape(count, -1) for part in parts]
    table = np.zeros((count + 1, sum(part.shape[1] for part in columns)), np.float32)
    np.concatenate(columns, 1, out=table[:-1])
    return table
