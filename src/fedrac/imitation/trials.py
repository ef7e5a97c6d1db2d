"""Try noise, or an imitation, on one client, and stop at the first episode that goes badly.

A trial never plays the seeds of the episodes that it is compared with. So it ends alike on a
simulator and on a machine that cannot be replayed.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import count
from statistics import fmean
from typing import cast

import numpy as np

from fedrac.config import Config
from fedrac.core.seeds import generator, reset_seed
from fedrac.federation.client.environments import Environments
from fedrac.federation.client.scaling import policy_from
from fedrac.federation.outcomes import Report
from fedrac.federation.start_tasks import Demonstrate, StartTask, Trial
from fedrac.rollouts.demonstration import demonstration
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.ongoing import within_one_episode
from fedrac.rollouts.trajectory import Episode, Rollout

TRIAL_SHARE = 0.25  # of a rollout's steps, after which a trial's episode is its last
MOST_FURTHER_ROLLOUTS = 4
LEAST_MARGIN = 0.25  # of the usual size, by which one episode may pass the controller's worst
TELLING_EPISODES = 10  # the range of fewer says too little of the controller's worst


def usual_rollout(environments: Environments, task: StartTask) -> Rollout:
    """Let the controller drive without noise, and hold its episodes for the trials."""
    rollout = environments.controllers_rollout(task, [0.0] * len(task.exploration))
    environments.usual_episodes[task.client] = _episodes_in(rollout)
    return rollout


def run_trial(config: Config, environments: Environments, task: Trial) -> Report:
    """Play a few episodes, and report how they compare with the controller's usual ones."""
    if task.client not in environments.usual_episodes:
        environments.trial_steps += len(usual_rollout(environments, task).steps.rewards)
    usual = environments.usual_episodes[task.client]
    tried: list[Episode] = []
    steps = 0
    with closing(environments.open(task.as_kind(Demonstrate))) as simulator:
        for part in _episode_by_episode(config, task, cast(GymSimulator, simulator)):
            steps += len(part.steps.rewards)
            tried += part.episodes if tried else _episodes_in(part)
            if goes_worse(config, tried[-1], usual) or steps >= TRIAL_SHARE * config.ppo.steps:
                break
    usual = _until_as_bad(config, environments, task, tried[-1], usual)
    returns = [episode.total for episode in usual]
    variance = np.var(returns, ddof=1) if len(returns) > 1 else 0.0
    metrics = {
        "went_worse": float(goes_worse(config, tried[-1], usual)),
        "tried_return": fmean(episode.total for episode in tried),
        "usual_return": fmean(returns),
        "usual_size": _size_of(returns),
        "luck": float(variance * (1 / len(usual) + 1 / len(tried))),  # the difference's variance
    }
    return task.answer(steps=steps, metrics=metrics)


def _until_as_bad(
    config: Config, environments: Environments, task: Trial, episode: Episode, usual: list[Episode]
) -> list[Episode]:
    """Return `usual`, and more of the controller's own episodes while `episode` is worse than all.

    A controller has bad days too. Waiting for one costs time, and adds no risk.
    """
    no_noise = [0.0] * len(task.exploration)
    for number in range(1, 1 + MOST_FURTHER_ROLLOUTS):
        if not goes_worse(config, episode, usual):
            break
        rollout = environments.controllers_rollout(task, no_noise, number)
        environments.trial_steps += len(rollout.steps.rewards)
        usual = usual + _episodes_in(rollout)
    return usual


def goes_worse(config: Config, episode: Episode, usual: Sequence[Episode]) -> bool:
    """Return whether an episode ends sooner, earns less or counts more than the `usual` ones do.

    Only a tally with a limit is known to be bad. One that stays within its number is not.
    """
    lengths = {each.length or 0 for each in usual}
    have_a_full_length = len(lengths) == 1 or not any(each.terminated for each in usual)
    ends_early = have_a_full_length and episode.terminated and (episode.length or 0) < min(lengths)
    if ends_early and "early-endings" not in config.population.allow:
        return True
    for name, limit in config.safety.limits.items():
        tally = episode.tally.get(name, -np.inf)
        is_allowed = limit != "controller" and tally <= limit
        tallies = [each.tally.get(name, 0) for each in usual]
        if not is_allowed and _is_far_above(tally, tallies, abs(fmean(tallies))):
            return True
    losses = [-each.total for each in usual]
    return _is_far_above(-episode.total, losses, _size_of(losses))


def _is_far_above(value: float, usual: Sequence[float], size: float) -> bool:
    """Return whether `value` passes the highest of `usual`, of that size, by more than luck."""
    by_luck = np.ptp(usual) * max(1, TELLING_EPISODES / len(usual))
    return bool(value > max(usual) + max(by_luck, LEAST_MARGIN * size))


def _size_of(returns: Sequence[float]) -> float:
    """Return the size of a usual return, or 1 for a controller that never loses anything.

    Beside a return of 0, any noise at all would cost too much.
    """
    return 1.0 if np.allclose(returns, 0) else abs(fmean(returns))


def _episode_by_episode(config: Config, task: Trial, simulator: GymSimulator) -> Iterator[Rollout]:
    """Yield each episode's steps, up to a rollout's in all."""
    policy = policy_from(config, task, 0)
    purpose = f"trial of {task.player} with {task.exploration}"
    rng = generator(config.seed, purpose, 0, task.client)
    simulator.machine.is_on = task.player == "controller"
    left = config.ppo.steps
    for number in count():
        seed = reset_seed(config.seed, purpose, number, task.client)
        if task.player == "controller":
            part = demonstration(simulator, policy, task.exploration, rng, left, seed, True)
        else:
            no_noise = np.zeros((left, policy.spaces.actions.outputs), np.float32)
            part = simulator.collect(policy, within_one_episode(simulator, no_noise), seed)
        yield part
        left -= len(part.steps.rewards)


def _episodes_in(rollout: Rollout) -> list[Episode]:
    """Return the episodes that ended, or else all the steps as one."""
    rewards = rollout.steps.rewards
    return rollout.episodes or [Episode(float(rewards.sum()), {}, len(rewards))]
