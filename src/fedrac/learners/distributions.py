"""A batch of action distributions. Every method gives one number a sample.

The arrays may be JAX's or NumPy's.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedrac.core.spaces.actions import option_grid
from fedrac.models.networks import IMPOSSIBLE, BoundNetwork
from fedrac.models.passes import batch_outputs

LOG_TWO_PI = float(np.log(2 * np.pi))


class Gaussian(NamedTuple):
    """A batch of normal distributions over continuous actions, with independent dimensions."""

    mean: Any  # [batch, dimensions]
    log_std: Any  # [dimensions], or the mean's shape

    def log_prob(self, raw_actions: Any) -> Any:
        z = (raw_actions - self.mean) * _exp(-self.log_std)
        return -(z**2 / 2 + self.log_std + LOG_TWO_PI / 2).sum(-1)

    def kl(self, new: "Gaussian") -> Any:
        """Return KL(self ‖ new)."""
        spread = _exp(2 * self.log_std) + (self.mean - new.mean) ** 2
        terms = new.log_std - self.log_std + (spread * _exp(-2 * new.log_std) - 1) / 2
        return _never_negative(terms.sum(-1))

    def entropy(self) -> Any:
        return (self.log_std + (LOG_TWO_PI + 1) / 2).sum(-1)


class Categorical(NamedTuple):
    """A batch of distributions over the options of one or more independent choices."""

    log_probs: Any  # [batch, choices, options]

    def log_prob(self, raw_actions: Any) -> Any:
        chosen = raw_actions[..., None] == np.arange(self.log_probs.shape[-1])
        return _library(self.log_probs).where(chosen, self.log_probs, 0).sum((-2, -1))

    def kl(self, new: "Categorical") -> Any:
        """Return KL(self ‖ new)."""
        terms = _exp(self.log_probs) * (self.log_probs - new.log_probs)
        return _never_negative(terms.sum((-2, -1)))

    def entropy(self) -> Any:
        return -(_exp(self.log_probs) * self.log_probs).sum((-2, -1))


class Mixed(NamedTuple):
    """A batch of distributions over actions that have both numbers and choices."""

    numbers: Gaussian
    options: Categorical

    def log_prob(self, raw_actions: Any) -> Any:
        count = self.numbers.mean.shape[-1]
        of_numbers = self.numbers.log_prob(raw_actions[..., :count])
        return of_numbers + self.options.log_prob(raw_actions[..., count:])

    def kl(self, new: "Mixed") -> Any:
        """Return KL(self ‖ new)."""
        return self.numbers.kl(new.numbers) + self.options.kl(new.options)

    def entropy(self) -> Any:
        return self.numbers.entropy() + self.options.entropy()


Distribution = Gaussian | Categorical | Mixed


def distribution(
    actor: BoundNetwork, observations: jax.Array, choices: tuple[int, ...], masks: Any = None
) -> Distribution:
    """Return the actor's policy at normalised observations."""
    return distribution_of(batch_outputs(actor, observations), actor.log_std, choices, masks)


def distribution_of(
    outputs: Any, log_std: Any, choices: tuple[int, ...], masks: Any
) -> Distribution:
    """Return the policy that an actor's `outputs` stand for.

    Args:
        outputs: A row for each sample.
        log_std: A Gaussian's noise, as a logarithm.
        choices: The number of options in each choice. It is empty for continuous actions.
        masks: The legal options, or None. An illegal one has no probability, and its score gets no
            gradient.
    """
    if not choices:
        return _gaussian(outputs, log_std)
    if not (count := len(log_std)):
        return _categorical(outputs, choices, masks)
    options = _categorical(outputs[:, count:], choices, masks)
    return Mixed(_gaussian(outputs[:, :count], log_std), options)


def _gaussian(means: Any, log_std: Any) -> Gaussian:
    return Gaussian(means, _library(means).broadcast_to(log_std, means.shape))


def _categorical(outputs: Any, choices: tuple[int, ...], masks: Any) -> Categorical:
    xp = _library(outputs)
    if masks is not None:
        outputs = xp.where(masks, outputs, IMPOSSIBLE)
    places, real = option_grid(choices)
    if real.all():  # a reshape's gradient is far cheaper than a gather's
        return Categorical(_log_softmax(outputs.reshape(-1, *real.shape)))
    return Categorical(_log_softmax(xp.where(real, outputs[:, places], IMPOSSIBLE)))


def _never_negative(divergence: Any) -> Any:
    """Set to 0 what rounding has made 0 or less.

    A divergence is at its minimum there, so its gradient is 0 too. Selecting, unlike clipping,
    keeps it so under a square root, whose own slope at 0 is infinite. NaN stays NaN.
    """
    return _library(divergence).where(divergence <= 0, 0, divergence)


def _library(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else jnp


def _exp(array: Any) -> Any:
    return _library(array).exp(array)


def _log_softmax(scores: Any) -> Any:
    if not isinstance(scores, np.ndarray):
        return jax.nn.log_softmax(scores)
    shifted = scores - scores.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@partial(jax.jit, static_argnums=3)
def divergences(
    one: BoundNetwork,
    other: BoundNetwork,
    observations: jax.Array,
    choices: tuple[int, ...],
    masks: Any = None,
) -> jax.Array:
    """Return KL(one ‖ other) at each observation."""
    first: Any = distribution(one, observations, choices, masks)
    return first.kl(distribution(other, observations, choices, masks))
