"""A client's evaluation episodes: the same in every round, and in every run with this seed."""

from collections.abc import Iterator

import numpy as np

from fedrac.config import Config
from fedrac.core.seeds import generator, reset_seed


def evaluation_episodes(
    config: Config, client: int
) -> Iterator[tuple[int, np.random.Generator | None]]:
    """For each episode, its reset's seed and, if actions are sampled, their source of noise."""
    evaluation = config.evaluation
    seed = config.seed if evaluation.seed is None else evaluation.seed
    rng = generator(seed, "evaluation noise", 0, client) if evaluation.sample else None
    for episode in range(evaluation.episodes):
        yield reset_seed(seed, "evaluation", episode, client), rng
