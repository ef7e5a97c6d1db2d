"""Play a client's evaluation episodes, with the policy or with one of its references.

They are the same episodes in every round, and in every run with this seed.
"""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from fedrac.config import Config
from fedrac.config.base import with_values
from fedrac.core.seeds import generator, reset_seed
from fedrac.core.spaces.actions import ChoiceActions
from fedrac.federation.client.environments import Environments
from fedrac.federation.client.scaling import policy_from
from fedrac.federation.outcomes import Ending, Report
from fedrac.federation.tasks import Evaluate, Score
from fedrac.models.built_in import silenced
from fedrac.models.policy import Policy
from fedrac.rollouts.trajectory import Episode, episode_metrics


def score(config: Config, environments: Environments, task: Evaluate | Score) -> Report:
    """Play the task's episodes. The report is empty if the client lacks or forbids its player."""
    if task.player != "policy" and task.player not in config.references:
        return task.answer()
    policy = policy_from(config, task, task.round)
    if task.player == "random":
        policy = _RandomPolicy(policy.spaces, policy.normalise, silenced(policy.network))
        config = with_values(config, {"evaluation.sample": True})
    is_fresh = isinstance(task, Score) and task.fresh
    with closing(environments.open(task)) as simulator:
        episodes = [
            simulator.play(policy, seed, config.evaluation.max_steps, rng)
            for seed, rng in evaluation_episodes(config, task.client, is_fresh)
        ]
    return task.answer(
        metrics=episode_metrics(episodes),
        returns=tuple(episode.total for episode in episodes),
        lengths=tuple(episode.length or 0 for episode in episodes),
        endings=tuple(_ending_of(episode) for episode in episodes),
    )


def _ending_of(episode: Episode) -> Ending:
    if episode.tally.get("cut"):
        return "cut"
    return "terminated" if episode.terminated else "truncated"


class _RandomPolicy(Policy):
    """A policy whose network gives zeros, so its noise is its action, on the fast paths too."""

    def noise(self, rng: np.random.Generator, steps: int, correlation: float = 0.0) -> np.ndarray:
        """Return draws that are uniform over choices or bounds, and normal where there are none."""
        actions = self.spaces.actions
        noise = actions.noise(rng, steps, 0.0)
        if not isinstance(actions, ChoiceActions):
            numbers = noise[:, : actions.stds]
            numbers[:] = np.where(actions.bounded, rng.uniform(-1, 1, numbers.shape), numbers)
        return noise.astype(np.float32)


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
