"""PPO's actor and critic."""

from collections.abc import Mapping

import numpy as np
from threadpoolctl import threadpool_limits

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.spaces import Spaces
from fedrac.learners.protocol import LocalUpdate
from fedrac.models.networks import Layout, Network
from fedrac.rollouts.trajectory import Rollout


class PPOLearner:
    """The two networks of the paper's experiments. They share no weights."""

    def __init__(self, config: Config, spaces: Spaces) -> None:
        self.config = config
        self.settings = settings = config.ppo
        self.normalises = settings.normalise_observations
        inputs = spaces.input_size
        actions = spaces.actions
        self.choices = actions.choices
        stds = 0 if actions.choices else actions.outputs
        self.actor = Layout(
            (inputs, *settings.actor_hidden, actions.outputs), stds, settings.activation
        )
        self.critic = Layout((inputs, *settings.critic_hidden, 1), 0, settings.activation)
        self.sizes = {"actor": self.actor.size, "critic": self.critic.size}
        self.layouts = {"actor": self.actor.parts, "critic": self.critic.parts}
        self.hidden_units = sum(settings.actor_hidden + settings.critic_hidden)

    def initial(self, rng: np.random.Generator) -> Arrays:
        actor_rng, critic_rng = rng.spawn(2)  # so that one's shape leaves the other as it is
        return {
            "actor": self._initial(self.actor, self.settings.actor_gain, actor_rng),
            "critic": self._initial(self.critic, self.settings.critic_gain, critic_rng),
        }

    def acting_network(self, actor: np.ndarray, rounds_done: int) -> Network:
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

    def _initial(self, layout: Layout, last_gain: float, rng: np.random.Generator) -> np.ndarray:
        flat = np.zeros(layout.size, np.float32)
        network = layout.unpack(flat)
        gains = [self.settings.hidden_gain] * (len(network.layers) - 1) + [last_gain]
        with threadpool_limits(1):  # threads would let the number of cores change the rounding
            for (weights, _), gain in zip(network.layers, gains, strict=True):
                weights[:] = gain * _orthogonal(rng, *weights.shape)
        network.log_std[:] = np.log(self.settings.initial_std)
        return flat


def _orthogonal(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    basis, triangle = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    basis *= np.sign(np.diag(triangle))  # QR's own choice of signs is not uniform
    return basis if rows >= columns else basis.T
