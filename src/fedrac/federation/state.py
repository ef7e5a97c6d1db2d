"""Everything that lasts from round to round. It is the checkpoint."""

from dataclasses import dataclass, field

import numpy as np

from fedrac.core.arrays import Arrays
from fedrac.core.moments import Statistics
from fedrac.core.spaces import Spaces


@dataclass(frozen=True)
class State:
    spaces: Spaces
    weights: Arrays  # "actor" and "critic"
    statistics: Statistics
    betas: np.ndarray  # each client's KL penalty
    round: int = 0  # how many are done
    env_steps: int = 0
    memory: dict[str, Arrays] = field(default_factory=dict)  # the strategy's, for each network
    own_weights: dict[int, Arrays] = field(default_factory=dict)  # in mode "alone"
    own_statistics: dict[int, Statistics] = field(default_factory=dict)  # if kept per client

    def weights_of(self, client: int) -> Arrays:
        return self.own_weights.get(client, self.weights)

    def statistics_of(self, client: int) -> Statistics:
        return self.own_statistics.get(client, self.statistics)
