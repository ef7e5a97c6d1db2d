"""Play a client's evaluation episodes, with the policy or with one of its references.

They are the same episodes in every round, and in every run with this seed.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import cast

import numpy as np

from fedrac.config import Config
from fedrac.config.base import with_values
from fedrac.core.errors import BadInput
from fedrac.core.seeds import generator, reset_seed
from fedrac.core.spaces.actions import ChoiceActions
from fedrac.evaluation.summary import own_summary
from fedrac.federation.client.environments import Environments
from fedrac.federation.client.scaling import policy_from
from fedrac.federation.outcomes import Ending, Report
from fedrac.federation.tasks import Evaluate, Score, Task
from fedrac.models.built_in import silenced
from fedrac.models.policy import Policy
from fedrac.rollouts.controlled import Controlled
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.trajectory import Episode, episode_metrics
from fedrac.store.evaluation import DEPLOY

Seeded = tuple[int, np.random.Generator | None]  # an episode's seed, and any source of noise


def score(config: Config, environments: Environments, task: Evaluate | Score) -> Report:
    """Play the task's episodes. The report is empty if the client lacks or forbids its player."""
    if task.player != "policy" and task.player not in config.references:
        return task.answer()
    policy = policy_from(config, task, task.round)
    if task.player == "random":
        policy = _RandomPolicy(policy.spaces, policy.normalise, silenced(policy.network))
        config = with_values(config, {"evaluation.sample": True})
    is_fresh = isinstance(task, Score) and task.fresh
    seeds = list(evaluation_episodes(config, task.client, is_fresh))
    most_steps = config.evaluation.max_steps
    if task.interleaved and config.compares_with_controller:
        with closing(environments.open(task.as_kind(Score, player="controller"))) as simulator:
            report = _by_turns(config, task, cast(GymSimulator, simulator), policy, seeds)
    else:
        with closing(environments.open(task)) as simulator:
            episodes = [simulator.play(policy, seed, most_steps, rng) for seed, rng in seeds]
        report = _report_on(task, episodes)
    return _with_own_judgement(config, report) if config.privacy.secure_aggregation else report


def _with_own_judgement(config: Config, report: Report) -> Report:
    """Return `report` with what only the client can tell, where the coordinator sees just sums."""
    [entry] = own_summary(config, report)["clients"]
    judgement = {"breaks_limits": float(bool(entry.get("broken_limits")))}
    if "decision" in entry:
        judgement["deploys"] = float(entry["decision"] == DEPLOY)
    return replace(report, metrics=report.metrics | judgement)


def _by_turns(
    config: Config, task: Task, simulator: GymSimulator, policy: Policy, seeds: list[Seeded]
) -> Report:
    """Let the policy and the controller take turns on one machine, so that a drift favours neither.

    Each pair of episodes has one seed, and each player is first in every other pair.
    """
    machine = cast(Controlled, simulator.machine)
    episodes: dict[bool, list[Episode]] = {False: [], True: []}  # by whether the controller drove
    starts: dict[bool, list[bytes]] = {False: [], True: []}
    warnings: tuple[str, ...] = ()
    for number, (seed, rng) in enumerate(seeds):
        for is_on in (True, False) if number % 2 else (False, True):
            if is_on and warnings:
                continue
            machine.is_on = is_on
            try:
                episode = simulator.play(policy, seed, config.evaluation.max_steps, rng)
            except Exception as error:
                if not is_on or isinstance(error, BadInput):
                    raise
                warnings = (f"Its controller is not compared, as that failed: {error}"[:300],)
                continue
            episodes[is_on].append(episode)
            starts[is_on].append(simulator.flatten(machine.start[0]).tobytes())
    report = _report_on(task, episodes[False])
    if warnings:
        return replace(report, warnings=warnings)
    same_starts = starts[True] == starts[False] and len(set(starts[True])) > 1
    return replace(report, rival=_report_on(task, episodes[True]), same_starts=same_starts)


def _report_on(task: Task, episodes: list[Episode]) -> Report:
    names = sorted({name for episode in episodes for name in episode.tally})
    return task.answer(
        metrics=episode_metrics(episodes),
        returns=tuple(episode.total for episode in episodes),
        lengths=tuple(episode.length or 0 for episode in episodes),
        endings=tuple(_ending_of(episode) for episode in episodes),
        tallies={name: tuple(each.tally.get(name, 0.0) for each in episodes) for name in names},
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


def evaluation_episodes(config: Config, client: int, fresh: bool = False) -> Iterator[Seeded]:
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
