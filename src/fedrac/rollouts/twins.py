"""Play a rollout's episodes twice, so that a learner can tell its actions' effects from luck.

Twins share their resets' seeds, and with those the weather, the prices or the set points. Their
exploration is independent, so that one is a fair baseline for the other (Mao et al., Variance
Reduction for Reinforcement Learning in Input-Driven Environments).
"""

from collections.abc import Callable
from contextlib import closing

import numpy as np

from fedrac.rollouts.simulator import Simulator
from fedrac.rollouts.trajectory import Rollout


def twinned(
    open_simulator: Callable[[], Simulator],
    collect: Callable[[Simulator, int], Rollout],
    steps: int,
) -> Rollout:
    """Play half of `steps`, and then their twins. If no episode ends that soon, each has all.

    `collect` takes so many more steps in an environment, from the same seed and with new noise.
    """

    def play(goes_on: Callable[[Rollout], bool]) -> list[Rollout]:
        with closing(open_simulator()) as simulator:
            if hasattr(simulator, "seeds_every_reset"):
                simulator.seeds_every_reset = True
            half = collect(simulator, steps // 2)
            return [half, collect(simulator, steps // 2)] if goes_on(half) else [half]

    first = play(lambda half: not half.episodes)
    rollout = Rollout.joined(first + play(lambda _: len(first) > 1))
    count = len(rollout.steps.rewards)
    return rollout._replace(twins=np.roll(np.arange(count), count // 2))
