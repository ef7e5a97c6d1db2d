"""Everything that lasts from round to round. It is the checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fedrac.core.arrays import Arrays
from fedrac.core.moments import Moments, Statistics
from fedrac.core.spaces import Spaces
from fedrac.core.terminal import score
from fedrac.federation.tasks import Train
from fedrac.learners.protocol import MOST_STD, STEP_SCALE

EVERY_CLIENT = -1  # in place of a client's number

POOR_IMITATION_ADVICE = (
    "The controller may act on what the policy cannot see. Put its memory into the observation, "
    "as a wrapper that stacks frames does, and name its parameters in population.context. "
    "Where those are unknown, name the column of the clients' names there. "
    "With safety.max_correction, the policy begins as the controller itself."
)


class Imitation(NamedTuple):
    """How a start from the controller went."""

    exploration: float  # the most for any part of an action, as in imitation/exploration.py
    scale: float  # of the actor's steps, where a policy that starts at random has 1
    error: float
    own_return: float | None
    controller_return: float | None
    is_poor: bool
    has_choices: bool
    logged_steps: int = 0  # of all clients, if it was fitted to logs
    too_much: float | None = None  # the lowest exploration that failed its trial
    is_exact: bool = False  # the policy began as the controller itself, under a correction

    def in_words(self) -> str:
        """Return how well the imitation fits, as a sentence or two for the user."""
        if self.is_exact:
            return "The policy began as the controller itself."
        fit = (
            f"makes the controller's choice in {1 - self.error:.1%} of steps"
            if self.has_choices
            else f"explains {max(0, 1 - self.error):.1%} of the controller's variance"
        )
        if self.logged_steps:
            fit += f", on the tenth of {self.logged_steps:,} logged steps that was held back"
        if self.own_return is not None and self.controller_return is not None:
            fit += f", and earned {score(self.own_return)} against {score(self.controller_return)}"
        if not self.is_poor:
            return f"The imitation {fit}."
        return f"The imitation is poor: it {fit}. {POOR_IMITATION_ADVICE}"

    def exploration_in_words(self) -> str:
        """Return the noise that training began with, and any that was found to be too much."""
        if self.has_choices:
            words = f"Exploration begins with a random choice in {self.exploration:.1%} of steps."
        else:
            words = f"Exploration begins at {self.exploration:.2g} of half the action's range."
        if self.too_much is None:
            return words
        return f"{words} With {self.too_much:.2g}, episodes went worse than the controller's."


class Lateness(NamedTuple):
    """The clients that rounds go on without, under `federation.staleness`."""

    tasks: Mapping[int, Train] = {}  # those that are still being worked on, by client
    slow: frozenset[int] = frozenset()  # the clients whose latest task was late
    time: float = 0.0  # in a simulation, since round 1 began
    due: Mapping[int, float] = {}  # likewise, when each of the tasks ends


@dataclass(frozen=True)
class State:
    """A run between two rounds: all that the next round needs, beside the settings."""

    spaces: Spaces
    weights: Arrays  # each network's, as a flat vector
    statistics: Statistics
    clients: int  # how many there are
    round: int = 0  # how many are done
    env_steps: int = 0
    memory: dict[str, Arrays] = field(default_factory=dict)  # the strategy's, for each network
    own_weights: dict[int, Arrays] = field(default_factory=dict)  # alone, or with personal parts
    own_statistics: dict[int, Statistics] = field(default_factory=dict)  # if kept per client
    personal: Arrays = field(default_factory=dict)  # masks of what counts in `own_weights`
    has_private_parts: bool = False  # some of those are never uploaded, so never shared
    optimizer: dict[str, Arrays] = field(default_factory=dict)  # the server's, for each network
    history: Arrays = field(default_factory=dict)  # if the selection looks at it
    recent_moments: dict[int, Statistics] = field(default_factory=dict)  # oldest first
    learner_memory: Arrays = field(default_factory=dict)  # such as PPO's KL penalties
    state_versions: dict[int, int] = field(default_factory=dict)  # as in PolicyTask, by client
    imitation: Imitation | None = None  # if the networks began as one
    activation: str = "relu"
    keep_alive: bool = False  # the probe found that new environments replay the same episodes
    # The actors that a strategy's `deployed_weights` gives, by client or under EVERY_CLIENT.
    acting: dict[int, np.ndarray] = field(default_factory=dict)
    # A client's own moments of the readings that it has in other units. The rest are NaN.
    own_units: dict[int, Moments] = field(default_factory=dict)
    shared_units: frozenset[int] = frozenset()  # the clients known to have the fleet's units
    held_weights: dict[int, Arrays] = field(default_factory=dict)  # by clients, under compression
    lateness: Lateness = field(default_factory=Lateness)

    @property
    def memories(self) -> dict[str, Arrays]:
        """Return the strategy's memory for each network."""
        return {network: self.memory.get(network, {}) for network in self.weights}

    @property
    def has_one_policy(self) -> bool:
        """Return False if the clients have trained alone, or have kept a part to themselves."""
        return bool(self.personal or not self.own_weights) and not self.has_private_parts

    @property
    def has_client_policies(self) -> bool:
        """Return whether the clients act with actors or statistics of their own."""
        has_own_actors = any("actor" in own for own in self.own_weights.values())
        return has_own_actors or bool(self.own_statistics or self.acting.keys() - {EVERY_CLIENT})

    @property
    def current_imitation(self) -> Imitation | None:
        """Return `imitation`, with its scale of steps as the rounds since have corrected it."""
        if not (self.imitation and STEP_SCALE in self.learner_memory):
            return self.imitation
        return self.imitation._replace(scale=float(self.learner_memory[STEP_SCALE]))

    def as_imitation(self, imitation: Imitation | None) -> "State":
        """Return the state of a run that goes on from `imitation`, in steps that suit its noise."""
        if not imitation:
            return self
        memory = self.learner_memory | {STEP_SCALE: np.array(imitation.scale)}
        if not imitation.has_choices:
            memory[MOST_STD] = np.array(imitation.exploration / (self.spaces.correction or 1))
        return replace(self, imitation=imitation, learner_memory=memory)

    def without_clients(self) -> "State":
        """Return the state as it is for clients that never trained."""
        acting = {EVERY_CLIENT: self.actor_of(EVERY_CLIENT)} if self.acting else {}
        return replace(self, own_statistics={}, own_weights={}, own_units={}, acting=acting)

    def actor_of(self, client: int) -> np.ndarray:
        """Return the actor with which `client` is scored and deployed."""
        if client in self.acting:
            return self.acting[client]
        if EVERY_CLIENT in self.acting:
            return self.acting[EVERY_CLIENT]
        return self.weights_of(client)["actor"]

    def weights_of(self, client: int) -> Arrays:
        """Return the global networks, with any parts that are `client`'s own."""
        return self.weights | {
            network: np.where(self.personal.get(network, True), own, self.weights[network])
            for network, own in self.own_weights.get(client, {}).items()
        }

    def statistics_of(self, client: int) -> Statistics:
        """Return the statistics that normalise `client`'s readings and rewards."""
        statistics = self.own_statistics.get(client, self.statistics)
        if client not in self.own_units:
            return statistics
        own = self.own_units[client]
        shared = statistics.observations
        is_shared = np.isnan(own.mean)
        mean = np.where(is_shared, shared.mean, own.mean)
        variance = np.where(is_shared, shared.variance, own.variance)
        return Statistics(Moments(shared.count, mean, variance), statistics.returns)
