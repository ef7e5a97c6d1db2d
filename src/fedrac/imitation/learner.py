"""Imitation as a Learner: the run's own networks, fitted to a controller's demonstrations.

Each of its rounds is one exchange, in which a few clients send a gradient and the server's Adam
takes the step.
"""

import math
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.moments import Moments, Statistics
from fedrac.core.spaces import Spaces
from fedrac.learners.protocol import ClientRound, Learner, LocalUpdate
from fedrac.learners.registry import learner_for
from fedrac.models.built_in import built_in_of
from fedrac.models.networks import BoundNetwork
from fedrac.models.perceptron import THE_PAST

EXCHANGES = 500
RATE = 0.02  # Adam's, at its highest
WARM_UP = 20  # the exchanges for which the rate rises. It then falls to 0


class ImitationLearner(Learner):
    """Fits the actor to the controller's standardised actions, and the critic to what they earn.

    SAC's critics are left as they are, since a controller's own actions cannot show what others
    would earn.

    Args:
        config: The run's settings.
        spaces: The clients'.
        actions: The moments of the controller's actions.
        exploration: The demonstrations' noise, for each part of an action.
    """

    def __init__(
        self, config: Config, spaces: Spaces, actions: Moments, exploration: np.ndarray
    ) -> None:
        super().__init__(config, spaces)
        self.pupil: Any = learner_for(config, spaces)  # PPO or SAC
        fitted = ["actor"] if self.pupil.replays else ["actor", "critic"]
        self.layouts = {network: self.pupil.layouts[network] for network in fitted}
        self.choices = spaces.actions.choices
        self.actions = actions
        self.exploration = exploration

    def initial_weights(self, rng: np.random.Generator) -> Arrays:
        return self.pupil.initial_weights(rng)

    def acting_network(self, actor: np.ndarray, rounds_done: int) -> BoundNetwork:
        return self.pupil.acting_network(self.in_own_units(actor), rounds_done)

    def begin_update(self, this_round: ClientRound) -> LocalUpdate:
        from fedrac.imitation.update import ImitationUpdate  # only a client imports JAX

        return ImitationUpdate(self, this_round)

    def steps_and_rate(self, network: str, round_number: int, samples: int) -> tuple[int, float]:
        return 1, 1.0

    def server_rate(self, memory: Arrays, network: str, round_number: int) -> float:
        """Rise, and then fall as a cosine. The last exchange only measures the error."""
        if round_number == EXCHANGES:
            return 0.0
        fall = (1 + math.cos(math.pi * (round_number - 1) / EXCHANGES)) / 2
        return min(1, round_number / WARM_UP) * fall

    def without_preferences(self, weights: Arrays, statistics: Statistics, value: float) -> Arrays:
        """Return first `weights` with no preference that the data would leave standing.

        PPO would take such a preference for a signal. So the critic is flat, at the usual `value`,
        and a reading that has never varied in `statistics` has no effect. Nor has the past, until
        the demonstrations show that it matters.
        """
        weights = {name: flat.copy() for name, flat in weights.items()}
        views = {name: getattr(self.pupil, name).unpack(weights[name]) for name in self.layouts}
        still = np.flatnonzero(~statistics.observations.has_scale)
        for network in views.values():
            for layer, inputs in built_in_of(network, "An imitation").input_columns().items():
                network.weights[f"{layer}/weights"][:, np.isin(inputs, [*still, THE_PAST])] = 0
        if "critic" in views:
            matrix, bias = views["critic"].layers[-1]
            matrix[:] = 0
            bias[:] = value / (statistics.returns.scale if self.config.ppo.normalise_rewards else 1)
        return weights

    def in_own_units(self, fitted: np.ndarray) -> np.ndarray:
        """Return an actor that was fitted to standardised actions, with their scale and noise.

        Under a correction nothing was fitted, and the actor is made to add nothing.
        """
        actor = fitted.copy()
        if self.choices:
            return actor
        network = self.pupil.actor.unpack(actor)
        matrix, biases = network.layers[-1]
        means = slice(len(self.exploration))
        if correction := self.spaces.correction:
            network.log_std[:] = np.log(self.exploration / correction)
            matrix[means] = 0
            biases[means] = 0
        else:
            network.log_std[:] = np.log(self.exploration)
            scale = np.sqrt(self.actions.variance)
            matrix[means] = matrix[means] * scale[:, None]
            biases[means] = biases[means] * scale + self.actions.mean
        return actor
