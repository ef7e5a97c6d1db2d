"""PPO's actor and critic."""

from collections.abc import Mapping

import numpy as np
from threadpoolctl import threadpool_limits

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.spaces import Spaces
from fedrac.learners.protocol import LocalUpdate
from fedrac.models.architectures import network_for
from fedrac.models.networks import BoundNetwork, Layout
from fedrac.rollouts.trajectory import Rollout


class PPOLearner:
    """The two networks of the paper's experiments. They share no weights."""

    def __init__(self, config: Config, spaces: Spaces) -> None:
        self.config = config
        self.settings = settings = config.ppo
        self.normalises = settings.normalise_observations
        actions = spaces.actions
        self.choices = actions.choices
        actor = network_for(config, spaces.input_size, actions.outputs, settings.actor_hidden)
        critic = network_for(config, spaces.input_size, 1, settings.critic_hidden)
        self.actor = Layout(actor, stds=0 if actions.choices else actions.outputs)
        self.critic = Layout(critic)
        self.sizes = {"actor": self.actor.size, "critic": self.critic.size}
        self.layouts = {"actor": self.actor.parts, "critic": self.critic.parts}
        self.hidden_units = sum(settings.actor_hidden + settings.critic_hidden)

    def initial(self, rng: np.random.Generator) -> Arrays:
        ppo = self.settings
        actor_rng, critic_rng = rng.spawn(2)  # so that one's shape leaves the other as it is
        with threadpool_limits(1):  # threads would let the number of cores change the rounding
            return {
                "actor": self.actor.initial_weights(actor_rng, ppo.actor_gain, ppo.initial_std),
                "critic": self.critic.initial_weights(critic_rng, ppo.critic_gain),
            }

    def acting_network(self, actor: np.ndarray, rounds_done: int) -> BoundNetwork:
        return self.actor.unpack(actor)

    def values(
        self, critic: np.ndarray, observations: np.ndarray, actions: np.ndarray
    ) -> np.ndarray:
        """Return the critic's values as one column, since it judges the state alone."""
        return self.critic.unpack(critic)(observations)

    def begin_update(
        self,
        received: Arrays,
        rollout: Rollout,
        round_number: int,
        generators: Mapping[str, np.random.Generator],
    ) -> LocalUpdate:
        from fedrac.learners.ppo.update import PPOUpdate  # only a client imports JAX

        return PPOUpdate(self, received, rollout, round_number, generators)

    def steps_and_rate(self, network: str, round_number: int, samples: int) -> tuple[int, float]:
        return self.settings.gradient_steps(samples, network), self.settings.rate(
            network, round_number
        )
