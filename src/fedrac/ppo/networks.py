"""The actor and the critic. Outside the learner, each is one flat float32 vector."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from fedrac.arrays import Arrays
from fedrac.config import PPO
from fedrac.policy import Layers, forward
from fedrac.spaces import Spaces


class Network(NamedTuple):
    layers: Layers
    log_std: Any  # empty except in a Gaussian actor


@dataclass(frozen=True)
class Layout:
    """A flat vector holds each layer's weights and then its biases, and last any log_std."""

    widths: tuple[int, ...]
    stds: int = 0

    @property
    def size(self) -> int:
        return sum((inputs + 1) * outputs for inputs, outputs in pairwise(self.widths)) + self.stds

    def unpack(self, flat: Any) -> Network:
        layers = []
        for inputs, outputs in pairwise(self.widths):
            block, flat = flat[: (inputs + 1) * outputs], flat[(inputs + 1) * outputs :]
            layers.append((block[:-outputs].reshape(outputs, inputs), block[-outputs:]))
        return Network(layers, flat)


class Perceptrons:
    """The two networks of the paper's experiments. They share no weights."""

    def __init__(self, settings: PPO, spaces: Spaces) -> None:
        self.settings, self.normalises = settings, settings.normalise_observations
        inputs, actions = spaces.observation_size, spaces.actions
        self.choices = actions.choices
        stds = 0 if actions.choices else actions.outputs
        self.actor = Layout((inputs, *settings.actor_hidden, actions.outputs), stds)
        self.critic = Layout((inputs, *settings.critic_hidden, 1))
        self.sizes = {"actor": self.actor.size, "critic": self.critic.size}

    def initial(self, rng: np.random.Generator) -> Arrays:
        actor_rng, critic_rng = rng.spawn(2)  # so that one's shape leaves the other as it is
        return {
            "actor": self._initial(self.actor, self.settings.actor_gain, actor_rng),
            "critic": self._initial(self.critic, self.settings.critic_gain, critic_rng),
        }

    def behaviour(self, actor: np.ndarray, rounds_done: int) -> Network:
        return self.actor.unpack(actor)

    def values(
        self, critic: np.ndarray, observations: np.ndarray, actions: np.ndarray
    ) -> np.ndarray:
        """One column: this critic judges the state alone."""
        return forward(self.critic.unpack(critic).layers, observations)

    def pace(self, network: str, round_number: int, samples: int) -> tuple[int, float]:
        """How many gradient steps a client takes, and at what rate."""
        return self.settings.gradient_steps(samples), self.settings.rate(network, round_number)

    def _initial(self, layout: Layout, last_gain: float, rng: np.random.Generator) -> np.ndarray:
        flat = np.zeros(layout.size, np.float32)
        layers, log_std = layout.unpack(flat)
        gains = [self.settings.hidden_gain] * (len(layers) - 1) + [last_gain]
        with threadpool_limits(1):  # threads would let the number of cores change the rounding
            for (weights, _), gain in zip(layers, gains, strict=True):
                weights[:] = gain * _orthogonal(rng, *weights.shape)
        log_std[:] = np.log(self.settings.initial_std)
        return flat


def _orthogonal(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    basis, triangle = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    basis *= np.sign(np.diag(triangle))  # QR's own choice of signs is not uniform
    return basis if rows >= columns else basis.T
