"""Compare a client's log with its environment, before the policy takes a step there."""

import numpy as np

from fedrac.config import Config
from fedrac.config.checks import refusal
from fedrac.core.moments import WIDEST, Moments
from fedrac.core.spaces.observations import column_names
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.trajectory import Rollout


def refuse_unlike_log(config: Config, simulator: GymSimulator, log: Rollout, seed: int) -> None:
    """Reset the environment, and raise BadInput if a reading lies far outside all that is logged.

    That shows columns that are swapped, or in other units. No step is taken.
    """
    if "unlike-logs" in config.population.allow:
        return
    simulator.begin(seed)
    assert simulator.observation is not None
    readings = slice(simulator.spaces.uncorrected.observation_size)
    first = simulator.observation[readings]
    logged = log.steps.observations[:, readings]
    low = logged.min(0)
    high = logged.max(0)
    moments = Moments.of(logged)
    distances = np.maximum(low - first, first - high)
    is_far = moments.has_scale & (distances > WIDEST * moments.scale)
    if is_far.any():
        place = int(is_far.argmax())
        names = config.logs.observation or column_names(simulator.spaces.observation)
        raise refusal(
            "unlike-logs",
            f"The log's '{names[place]:.80}' lies from {low[place]:g} to {high[place]:g}, and the "
            f"environment's reading {place} begins at {first[place]:g}. Give logs.observation in "
            "the environment's order and units.",
        )
