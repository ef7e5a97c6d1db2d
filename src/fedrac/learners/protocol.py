"""The Learner protocol: a way of learning, with a client's half and a coordinator's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.moments import Moments
from fedrac.core.seeds import generator, in_rollout
from fedrac.core.spaces import Spaces
from fedrac.models.architectures import network_for
from fedrac.models.networks import BoundNetwork, Layout, Normaliser, Part
from fedrac.rollouts.trajectory import Episode, Rollout

Metrics = dict[str, float]
Fit = tuple[np.ndarray, Metrics]  # a network's new weights, and what was measured
Combine = Callable[[Sequence[np.ndarray], Sequence[float]], np.ndarray]  # vectors, their sizes

STEP_SCALE = "step_scale"  # in a learner's memory after an imitation: the size of its small noise
MOST_STD = "most_std"  # likewise: the noise that was found to be safe, which learning never passes


class Steering(NamedTuple):
    """How a client bends its gradient steps on one network.

    Args:
        proximal: μ. μ · (local − received) joins the gradient.
        correction: A vector that joins each step's direction, after clipping and Adam's scaling.
    """

    proximal: float | None = None
    correction: np.ndarray | None = None


class Exchange(NamedTuple):
    """One of the `total` round trips among which a network's gradient steps are shared."""

    number: int = 0  # from 0
    total: int = 1

    @property
    def last(self) -> bool:
        return self.number == self.total - 1

    def share_of(self, steps: int) -> slice:
        """Return this exchange's share of `steps` gradient steps."""
        return slice(steps * self.number // self.total, steps * (self.number + 1) // self.total)


class Raw(NamedTuple):
    """A rollout as the environment gave it, for a learner that keeps steps while the scales change.

    Attributes:
        rollout: The client's steps.
        normalise: Turns raw readings into those that the networks now see.
        rewards: The fleet's moments of what sets the rewards' scale.
        log: The steps that the client had recorded before, for a learner that replays them.
    """

    rollout: Rollout
    normalise: Normaliser
    rewards: Moments
    log: Rollout | None = None


class ClientRound(NamedTuple):
    """All that one client has to learn from, for one rollout.

    Attributes:
        seed: The run's.
        number: The round in progress, from 1.
        client: The client's number.
        received: The networks that collected the rollout. For the round's first, the global ones.
        rollout: The client's steps, as the networks see them.
        hyperparameters: What `Learner.hyperparameters` gave at the coordinator.
        client_state: What `LocalUpdate.client_state` gave after the last rollout that counted.
        from_strategy: What `FedAvg.loss_values` gave at the coordinator.
        rollout_number: Which of the round's `federation.local_rollouts` this is, from 0.
        global_weights: The networks as the round began, if `received` has moved on from them.
        raw: The same rollout, unscaled.
        steering: Each network's, for a learner that fits them all together.
        controllers_episodes: In a client's first round, if a limit follows its controller.
    """

    seed: int
    number: int
    client: int
    received: Arrays
    rollout: Rollout
    hyperparameters: Mapping[str, float] = {}
    client_state: Mapping[str, np.ndarray] = {}
    from_strategy: Mapping[str, np.ndarray] = {}
    rollout_number: int = 0
    global_weights: Mapping[str, np.ndarray] = {}
    raw: Raw | None = None
    steering: Mapping[str, Steering] = {}
    controllers_episodes: Sequence[Episode] = ()

    def rng(self, purpose: str) -> np.random.Generator:
        """Return a new generator, seeded by the run, `purpose`, the rollout and the client."""
        purpose = in_rollout(purpose, self.rollout_number)
        return generator(self.seed, purpose, self.number, self.client)


class RoundMetrics(NamedTuple):
    """What the clients measured in a round. Under privacy, one entry stands for all of them.

    Attributes:
        by_client: Each client's metrics, by its number.
        steps: The steps that each learned from, in the same order.
        combine: The run's aggregator.
        number: The round's, from 1.
    """

    by_client: Mapping[int, Mapping[str, float]]
    steps: Sequence[int]
    combine: Combine
    number: int = 1

    def of(self, client: int) -> "RoundMetrics":
        """Return one client's metrics, as if it were the whole fleet."""
        return self._replace(by_client={client: self.by_client[client]}, steps=[1])

    def aggregate(self, name: str, power: int = 1) -> float:
        """Return the fleet's value of a metric. With a `power` of 2, it is the root mean square."""
        values = [np.array(metrics.get(name, 0.0) ** power) for metrics in self.by_client.values()]
        return float(self.combine(values, self.steps)) ** (1 / power)

    def having(self, name: str) -> "RoundMetrics":
        """Return the metrics of only the clients that report `name`, if any does."""
        pairs = zip(self.by_client.items(), self.steps, strict=True)
        steps = {client: count for (client, metrics), count in pairs if name in metrics}
        by_client = {client: self.by_client[client] for client in steps}
        return self._replace(by_client=by_client, steps=list(steps.values())) if steps else self


class LocalUpdate(ABC):
    """One client's learning from one rollout, in one exchange or in several.

    After a lost worker it is made anew between exchanges. So no exchange may depend on what an
    earlier one left on `self`, beyond what can be worked out again.
    """

    @abstractmethod
    def fit(
        self,
        network: str,
        start: np.ndarray,
        teachers: Arrays,
        steering: Steering,
        exchange: Exchange,
    ) -> Fit:
        """Take one exchange's steps on one network, and return its weights and any metrics.

        It is called for each network, and for the actor last.

        Args:
            network: The network's name.
            start: A copy of its weights, as this exchange receives them.
            teachers: The networks to learn from, such as the critic that gives the advantages.
                The update order decides whether they are as received, or as just fitted.
            steering: How the strategy bends the steps.
            exchange: Which share of the steps to take. The metrics may wait for the last one.
        """

    def client_state(self) -> Arrays:
        """Return what the client keeps for its next round. It never reaches the coordinator."""
        return {}


class Learner(ABC):
    """A way of learning. Subclass this for your own, and set `layouts` in `__init__`.

    It is made anew in each round, so set attributes only in `__init__`. What lasts is
    the networks, the coordinator's `memory`, and each client's state.

    Attributes:
        layouts: The named parts of each network's flat vector. One network is the "actor".
        metrics: The names that each network's fit may send from a site, or add to a masked sum.
            One that ends in "_rms" is summed as a square.
        required_metrics: Those without which a report on the actor is left out.
        keeps_client_state: Whether `LocalUpdate.client_state` is to be stored.
        carries_episodes_on: Whether a rollout goes on from where the client's last one stopped.
            It needs a client state.
        replays: Whether it learns from old steps too, a client's log among them. Its rollouts are
            then short, and its rewards are scaled by their own size, not by that of their returns.
        normalises: Whether the networks see standardised observations.
        hidden_units: How many all the networks have, for a site's limit on memory.
    """

    layouts: dict[str, dict[str, Part]]
    metrics: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    required_metrics: ClassVar[tuple[str, ...]] = ()
    keeps_client_state: ClassVar[bool] = False
    carries_episodes_on: ClassVar[bool] = False
    replays: ClassVar[bool] = False
    hidden_units = 0

    def __init__(self, config: Config, spaces: Spaces) -> None:
        self.config = config
        self.spaces = spaces
        self.normalises = config.ppo.normalise_observations

    @property
    def sizes(self) -> dict[str, int]:
        """Return each network's number of weights, by its name."""
        return {
            network: max(part.span.stop for part in parts.values())
            for network, parts in self.layouts.items()
        }

    def layout_for(self, outputs: int, hidden: Sequence[int], stds: int = 0) -> Layout:
        """Return the layout of a network on the observations: a built-in one, or `network.module`.

        Args:
            outputs: The number of its outputs.
            hidden: The widths of its hidden layers.
            stds: The number of continuous actions for a Gaussian actor, and otherwise 0.
        """
        return Layout(network_for(self.config, self.spaces, outputs, hidden), stds)

    @abstractmethod
    def initial_weights(self, rng: np.random.Generator) -> Arrays:
        """Return each network's first weights as a flat float32 vector, drawn from `rng`."""

    @abstractmethod
    def acting_network(self, actor: np.ndarray, rounds_done: int) -> BoundNetwork:
        """Return the network that the flat `actor` acts with, after `rounds_done` rounds."""

    @abstractmethod
    def begin_update(self, this_round: ClientRound) -> LocalUpdate:
        """Return a client's update for `this_round`. Only this method should import JAX."""

    def steps_and_rate(self, network: str, round_number: int, samples: int) -> tuple[int, float]:
        """Return how many gradient steps a client takes on `samples` steps, and at what rate.

        SCAFFOLD divides by these. By default they are those that the [ppo] settings give.
        """
        ppo = self.config.ppo
        return ppo.gradient_steps(samples, network), ppo.rate(network, round_number)

    def hyperparameters(self, memory: Arrays, client: int) -> Metrics:
        """Return the numbers that `client` is sent with the networks, such as PPO's β.

        Args:
            memory: What `after_round` last returned. It is empty at first.
            client: The client's number.
        """
        return {}

    def after_local_rollout(
        self, hyperparameters: Mapping[str, float], metrics: Metrics, round_number: int
    ) -> Metrics:
        """Return the hyperparameters for a client's next local rollout. It runs on the client.

        Args:
            hyperparameters: Those of the rollout that it has just learned from.
            metrics: What the fits to that rollout measured.
            round_number: The round in progress, from 1.
        """
        return dict(hyperparameters)

    def local_settings(self, memory: Arrays, settings: Mapping[str, float]) -> Metrics:
        """Return a client's own settings, given the `settings` that the strategy chose for it."""
        return dict(settings)

    def averaged_once(self, memory: Arrays) -> tuple[str, ...]:
        """Return the networks that take all their steps at once, and wait for the last exchange."""
        return ()

    def server_rate(self, memory: Arrays, network: str, round_number: int) -> float:
        """Return a factor for the server optimiser's rate, for one network in one round."""
        return 1.0

    def after_round(self, memory: Arrays, metrics: RoundMetrics) -> Arrays:
        """Return the coordinator's next memory, which the checkpoint stores.

        Args:
            memory: As the round began.
            metrics: What the clients that finished the round reported in it.
        """
        return memory

    def values(
        self, critic: np.ndarray, observations: np.ndarray, actions: np.ndarray
    ) -> np.ndarray:
        """Return the critic's values, a row for each step. Only the paper's diagnostics ask.

        Args:
            critic: The critic's flat weights.
            observations: As the networks take them.
            actions: The actions at those steps, for a critic that judges them too.
        """
        raise NotImplementedError
