"""The functions that the analysed learner fits, each with one output for every action.

Each can write itself as the layers of an ordinary ReLU network. So policies, rollouts and
exports need to know nothing about them. They take NumPy's arrays or JAX's.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from fedrac.models.networks import Layers


class TwoLayer(NamedTuple):
    """Eq. 3: f(s, a) = Σᵢ bᵢ · relu(θᵢ · x) / √m, where x = (s, 1, one-hot a) / √3.

    The constant stands in for a bias. With s scaled to a norm of at most 1, so is x's.
    """

    initial: np.ndarray  # θ⁰, flat: the centre of the ball
    signs: np.ndarray  # b, never trained
    shrink: np.ndarray  # scales s

    @classmethod
    def drawn(cls, rng: np.random.Generator, shrink: np.ndarray, outputs: int, width: int) -> Self:
        """Eq. 4: each weight has variance 1 / (d·m), and each sign is ±1."""
        inputs = len(shrink) + 1 + outputs
        initial = rng.normal(0, (inputs * width) ** -0.5, width * inputs)
        return cls(
            initial.astype(np.float32), rng.choice(np.array([-1, 1], np.float32), width), shrink
        )

    def layers(self, flat: Any) -> Layers:
        xp = flat.__array_namespace__()
        width = len(self.signs)
        size = len(self.shrink)
        theta = flat.reshape(width, -1) / 3**0.5
        biases = (theta[:, size : size + 1] + theta[:, size + 1 :]).T  # the m units, for each a
        hidden = xp.tile(theta[:, :size] * self.shrink, (len(biases), 1)), biases.ravel()
        sums = xp.kron(xp.eye(len(biases), dtype=flat.dtype), self.signs / width**0.5)
        return [hidden, (sums, xp.zeros(len(biases), flat.dtype))]


class Linear(NamedTuple):
    """The scores of a log-linear policy: f(s, a) = θₐ · (s, 1) / √2."""

    initial: np.ndarray
    shrink: np.ndarray

    def layers(self, flat: Any) -> Layers:
        theta = flat.reshape(-1, len(self.shrink) + 1) / 2**0.5
        return [(theta[:, :-1] * self.shrink, theta[:, -1])]


class Tabular(NamedTuple):
    """A number for each state and action, stored as [states, actions]."""

    initial: np.ndarray
    states: int

    def layers(self, flat: Any) -> Layers:
        entries = flat.reshape(self.states, -1)
        return [(entries.T, np.zeros(entries.shape[1], np.float32))]


Function = TwoLayer | Linear | Tabular


def project(weights: Any, centre: Any, radius: Any) -> Any:
    """Return the point nearest to `weights` in the ball of `radius` round `centre`."""
    xp = weights.__array_namespace__()
    offset = weights - centre
    return centre + offset * (radius / xp.maximum(xp.sqrt(offset @ offset), radius))
