"""SAC as a Learner. It acts as PPO does, so whatever runs, scores or exports a policy takes it."""

from typing import ClassVar

import numpy as np
from threadpoolctl import threadpool_limits

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.errors import BadInput
from fedrac.core.spaces import Spaces
from fedrac.learners.limits import MULTIPLIER, cost_critics
from fedrac.learners.protocol import STEP_SCALE, ClientRound, Learner, LocalUpdate, Metrics
from fedrac.learners.sac.buffer import check_size
from fedrac.learners.sac.critics import TWINS, TwinCritics
from fedrac.models.networks import BoundNetwork, Layout
from fedrac.models.perceptron import perceptron_of

OUTPUT_GAIN = 0.01


class SACLearner(Learner):
    """A Gaussian actor, and twin critics with their temperature.

    The actor gives each action's mean, and then how far its noise differs in this state from the
    usual `log_std`. Only learning uses those. A client explores with the usual noise.
    """

    metrics: ClassVar = {
        "actor": ("entropy", MULTIPLIER),
        "critic": ("critic_loss", "temperature", "buffer_steps"),
    }
    keeps_client_state = True
    carries_episodes_on = True
    replays = True

    def __init__(self, config: Config, spaces: Spaces) -> None:
        super().__init__(config, spaces)
        self.settings = sac = config.sac
        actions = spaces.actions
        if actions.choices:
            raise BadInput(
                f"federation.learner = 'sac' needs actions that are numbers, and these are or hold "
                f"choices: {spaces.action['kind']}. PPO takes those."
            )
        check_size(sac.buffer, spaces)
        self.actor = self.layout_for(2 * actions.outputs, sac.actor_hidden, actions.stds)
        inputs = spaces.input_size + actions.outputs
        self.critic = Layout(TwinCritics(inputs, TWINS, tuple(sac.critic_hidden)))
        self.layouts = {"actor": self.actor.parts, "critic": self.critic.parts}
        self.cost_critics = cost_critics(config)
        self.layouts |= dict.fromkeys(self.cost_critics, self.critic.parts)
        self.hidden_units = sum(sac.actor_hidden) + TWINS * sum(sac.critic_hidden)

    def initial_weights(self, rng: np.random.Generator) -> Arrays:
        actor_rng, critic_rng = rng.spawn(2)
        with threadpool_limits(1):  # threads would let the number of cores change the rounding
            std = self.settings.initial_std
            weights = {"actor": self.actor.initial_weights(actor_rng, OUTPUT_GAIN, std)}
            for name in ("critic", *self.cost_critics):
                weights[name] = self.critic.initial_weights(critic_rng, OUTPUT_GAIN)
        return weights

    def acting_network(self, actor: np.ndarray, rounds_done: int) -> BoundNetwork:
        network = self.actor.unpack(actor)
        *hidden, (weights, biases) = network.layers
        means = slice(self.spaces.actions.outputs)
        layers = [*hidden, (weights[means], biases[means])]
        return perceptron_of(layers, network.log_std, self.config.ppo.activation)

    def begin_update(self, this_round: ClientRound) -> LocalUpdate:
        from fedrac.learners.sac.update import SACUpdate  # only a client imports JAX

        return SACUpdate(self, this_round)

    def hyperparameters(self, memory: Arrays, client: int) -> Metrics:
        """Tell the clients of any imitation, after which they go on with caution."""
        return {STEP_SCALE: float(memory[STEP_SCALE])} if STEP_SCALE in memory else {}

    def steps_and_rate(self, network: str, round_number: int, samples: int) -> tuple[int, float]:
        sac = self.settings
        if network == "actor":
            return sac.updates // 2, sac.learning_rate
        return sac.updates, sac.critic_learning_rate
