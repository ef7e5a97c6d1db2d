"""PPO as a Learner: its actor and critic, and its pacing at the coordinator."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from threadpoolctl import threadpool_limits

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.spaces import Spaces
from fedrac.learners.limits import MULTIPLIER, cost_critics
from fedrac.learners.ppo.pacing import BETA_FACTOR, KLController, adapted_beta
from fedrac.learners.ppo.search import PERSISTENCES, Search
from fedrac.learners.protocol import ClientRound, Learner, LocalUpdate, Metrics, RoundMetrics
from fedrac.models.convolution import encoded_size
from fedrac.models.networks import BoundNetwork


class PPOLearner(Learner):
    """The two networks of the paper's experiments. They share no weights."""

    metrics: ClassVar = {
        "actor": (
            "kl",
            "shared_kl",
            "entropy",
            "advantage_rms",
            BETA_FACTOR,
            *PERSISTENCES,
            MULTIPLIER,
        ),
        "critic": ("critic_loss", "explained_variance", "advantage_correlation"),
    }
    required_metrics = ("kl",)

    def __init__(self, config: Config, spaces: Spaces) -> None:
        super().__init__(config, spaces)
        self.settings = settings = config.ppo
        actions = spaces.actions
        self.choices = actions.choices
        self.actor = self.layout_for(actions.outputs, settings.actor_hidden, actions.stds)
        self.critic = self.layout_for(1, settings.critic_hidden)
        self.layouts = {"actor": self.actor.parts, "critic": self.critic.parts}
        self.cost_critics = cost_critics(config)
        self.layouts |= dict.fromkeys(self.cost_critics, self.critic.parts)
        self.hidden_units = sum(settings.actor_hidden + settings.critic_hidden)
        self.hidden_units += 2 * (config.network.memory + encoded_size(spaces.images))

    def initial_weights(self, rng: np.random.Generator) -> Arrays:
        ppo = self.settings
        actor_rng, critic_rng = rng.spawn(2)  # so that one's shape leaves the other as it is
        with threadpool_limits(1):  # threads would let the number of cores change the rounding
            actor = self.actor.initial_weights(actor_rng, ppo.actor_gain, ppo.initial_std)
            weights = {
                "actor": actor,
                "critic": self.critic.initial_weights(critic_rng, ppo.critic_gain),
            }
            for name in self.cost_critics:
                weights[name] = self.critic.initial_weights(critic_rng, 0.0)
        return weights

    def acting_network(self, actor: np.ndarray, rounds_done: int) -> BoundNetwork:
        return self.actor.unpack(actor)

    def values(
        self, critic: np.ndarray, observations: np.ndarray, actions: np.ndarray
    ) -> np.ndarray:
        """Return the critic's values as one column, since it judges the state alone."""
        return self.critic.unpack(critic)(observations)

    def begin_update(self, this_round: ClientRound) -> LocalUpdate:
        from fedrac.learners.ppo.limited_update import LimitedUpdate
        from fedrac.learners.ppo.update import PPOUpdate  # only a client imports JAX

        return (LimitedUpdate if self.cost_critics else PPOUpdate)(self, this_round)

    def steps_and_rate(self, network: str, round_number: int, samples: int) -> tuple[int, float]:
        kind = "critic" if network in self.cost_critics else network
        return super().steps_and_rate(kind, round_number, samples)

    def hyperparameters(self, memory: Arrays, client: int) -> Metrics:
        search = Search(self.config, memory)
        return self._pacing(memory).hyperparameters(client) | search.hyperparameters(client)

    def after_local_rollout(
        self, hyperparameters: Mapping[str, float], metrics: Metrics, round_number: int
    ) -> Metrics:
        beta = hyperparameters.get("beta", self.settings.initial_beta)
        adapted = adapted_beta(self.settings, beta, metrics["kl"], round_number)
        factor = hyperparameters.get(BETA_FACTOR, 1.0) * adapted / beta
        return {**hyperparameters, "beta": adapted, BETA_FACTOR: factor}

    def local_settings(self, memory: Arrays, settings: Mapping[str, float]) -> Metrics:
        return self._pacing(memory).local_settings(settings)

    def averaged_once(self, memory: Arrays) -> tuple[str, ...]:
        """Return the critic, unless it may have to carry a far reward to every client's states."""
        is_easy = self.settings.adaptive and Search(self.config, memory).was_needless
        return ("critic", *self.cost_critics) if is_easy else ()

    def server_rate(self, memory: Arrays, network: str, round_number: int) -> float:
        return self._pacing(memory).actor_share() if network == "actor" else 1.0

    def after_round(self, memory: Arrays, metrics: RoundMetrics) -> Arrays:
        search = Search(self.config, memory)
        return self._pacing(memory).next_memory(metrics) | search.next_memory(metrics)

    def _pacing(self, memory: Arrays) -> KLController:
        return KLController(self.config, bool(self.choices), memory)
