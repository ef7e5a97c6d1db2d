"""The analysed learner's actor f(s, a) and critic Q(s, a)."""

from typing import ClassVar

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.errors import BadInput
from fedrac.core.seeds import generator
from fedrac.core.spaces import Spaces
from fedrac.learners.analysed import schedules
from fedrac.learners.analysed.functions import Function, Linear, Tabular, TwoLayer
from fedrac.learners.protocol import ClientRound, Learner, LocalUpdate
from fedrac.models.networks import BoundNetwork, Part
from fedrac.models.perceptron import forward, perceptron_of

ACTION_LIMIT = 2.0  # a Gaussian's actions are clipped here for the critic, to bound its input
MAX_LAYER_WEIGHTS = 20_000_000


class AnalysedLearner(Learner):
    """The networks of the paper's proofs: two-layer, log-linear or tables."""

    metrics: ClassVar = {"actor": ("kl",), "critic": ("critic_loss", "explained_variance")}

    def __init__(self, config: Config, spaces: Spaces) -> None:
        super().__init__(config, spaces)
        self.actions = spaces.actions
        self.softmax = bool(self.actions.choices)
        self.normalises = spaces.observation["kind"] != "Discrete"  # one-hot: of norm 1 already
        _check(config, spaces, tabular=self.softmax and not self.normalises)
        size = spaces.observation_size
        outputs = self.actions.outputs
        state = _shrink(size, config.ppo.observation_clip if self.normalises else size**-0.5)
        self.actor = self._function("actor", state, outputs)
        if self.softmax:
            self.critic = self._function("critic", state, outputs)
        else:
            state_and_action = np.append(state, _shrink(outputs, ACTION_LIMIT)) / 2**0.5
            self.critic = self._function("critic", state_and_action, 1)
        sizes = {"actor": self.actor.initial.size, "critic": self.critic.initial.size}
        self.layouts = {n: {"weights": Part(slice(0, s), (s,))} for n, s in sizes.items()}
        self.hidden_units = 2 * config.analysis.width * outputs

    def initial_weights(self, rng: np.random.Generator) -> Arrays:
        """Return the first weights. They come from the run's seed, so every client knows them."""
        return {"actor": self.actor.initial, "critic": self.critic.initial}

    def acting_network(self, actor: np.ndarray, rounds_done: int) -> BoundNetwork:
        *hidden, (weights, biases) = self.actor.layers(actor)
        if self.softmax:
            coldness = schedules.inverse_temperature(self.config, rounds_done)
            layers = [*hidden, (weights * coldness, biases * coldness)]
            return perceptron_of(layers, np.zeros(0, np.float32))
        log_std = np.log(schedules.width(self.config, rounds_done))
        return perceptron_of(
            [*hidden, (weights, biases)], np.full(len(biases), log_std, np.float32)
        )

    def values(
        self, critic: np.ndarray, observations: np.ndarray, actions: np.ndarray
    ) -> np.ndarray:
        """Return Q for every action of a softmax, or as one column for the Gaussian's `actions`."""
        return forward(self.critic.layers(critic), self.critic_inputs(observations, actions))

    def critic_inputs(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        if self.softmax:
            return observations
        return np.hstack([observations, actions.clip(-ACTION_LIMIT, ACTION_LIMIT)])

    def begin_update(self, this_round: ClientRound) -> LocalUpdate:
        from fedrac.learners.analysed.update import AnalysedUpdate  # only a client imports JAX

        return AnalysedUpdate(self, this_round)

    def steps_and_rate(self, network: str, round_number: int, samples: int) -> tuple[int, float]:
        """Return the steps and their rate. A table's exact update counts as one step at rate 1."""
        if isinstance(getattr(self, network), Tabular):
            return 1, 1.0
        return super().steps_and_rate(network, round_number, samples)

    def _function(self, network: str, shrink: np.ndarray, outputs: int) -> Function:
        match getattr(self.config.analysis, network):
            case "two-layer":
                rng = generator(self.config.seed, f"analysed {network}")
                return TwoLayer.drawn(rng, shrink, outputs, self.config.analysis.width)
            case "log-linear":
                return Linear(np.zeros(outputs * (len(shrink) + 1), np.float32), shrink)
        return Tabular(np.zeros(len(shrink) * outputs, np.float32), len(shrink))


def _shrink(size: int, limit: float) -> np.ndarray:
    """Return factors that scale a vector with entries within ±`limit` to a norm of at most 1."""
    return np.full(size, 1 / (limit * size**0.5), np.float32)


def _check(config: Config, spaces: Spaces, tabular: bool) -> None:
    analysis = config.analysis
    outputs = spaces.actions.outputs
    if len(spaces.actions.choices) > 1 or "parts" in spaces.action:
        raise BadInput(
            f"The analysed learner takes Box or Discrete actions, not {spaces.action['kind']}."
        )
    if not tabular and (analysis.actor == "table" or analysis.critic != "two-layer"):
        raise BadInput(
            "A table needs Discrete observations and actions. "
            'Set analysis.actor and analysis.critic to "two-layer".'
        )
    if analysis.width * outputs * max(outputs, spaces.observation_size) > MAX_LAYER_WEIGHTS:
        raise BadInput(
            f"analysis.width gives a layer past the limit of {MAX_LAYER_WEIGHTS:,} weights."
        )
