"""A client's evaluation episodes: the same in every round, and in every run with this seed."""

from collections.abc import Iterator

import numpy as np

from fedrac.config import Config
from fedrac.core.seeds import generator, reset_seed


def evaluation_episodes(
    config: Config, client: int, fresh: bool = False
) -> Iterator[tuple[int, np.random.Generator | None]]:
    """Yield each episode's seed and, if actions are sampled, their source of noise.

    The `fresh` ones are a second set, so that one can choose a policy and the other measure it.
    """
    evaluation = config.evaluation
    purpose = "confirmation" if fresh else "evaluation"
    seed = config.seed if evaluation.seed is None else evaluation.seed
    whose = 0 if evaluation.same_episodes else client
    rng = generator(seed, f"{purpose} noise", 0, whose) if evaluation.sample else None
    for episode in range(evaluation.episodes):
        yield reset_seed(seed, purpose, episode, whose), rng
