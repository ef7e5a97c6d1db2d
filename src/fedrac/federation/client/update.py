"""The client's half of Algorithm 1: collect steps, and learn from them in the given order."""

from dataclasses import replace

import numpy as np

from fedrac.config import Config
from fedrac.core.seeds import generator
from fedrac.federation.client.environments import Environments, Work
from fedrac.federation.client.scaling import policy_from, scaled, with_moments
from fedrac.federation.client.transform import transformed
from fedrac.federation.outcomes import Report
from fedrac.federation.tasks import Calibrate, Collect, Train
from fedrac.learners.registry import learner_for


class Forgotten(Exception):
    """A later turn has come to a process that did not see the first."""


@np.errstate(all="ignore")  # the coordinator names a divergence
def local_update(config: Config, environments: Environments, task: Train) -> Report:
    """Run the received actor, and take this turn's steps on the networks that `task` steers.

    The networks share no weights, so the sequence of the two fits changes nothing. The update order
    is only this: which critic gives the actor its advantages.

    Args:
        config: The run's settings, with any that are this client's own.
        environments: Collects the client's steps, and holds them between turns.
        task: Brings the networks and the shared statistics.

    Returns:
        The fitted networks, the metrics and, where the task wants them, the rollout's moments.
    """
    rollout, played, update = _work_for(config, environments, task)
    start = task.weights
    steering = task.steering

    fitted = {}
    metrics = dict(played)
    critic = update.received["critic"]
    if "critic" in steering:
        fitted["critic"], measured = update.fit_critic(
            start["critic"], steering["critic"], task.turn
        )
        metrics |= measured
        if config.federation.order == "critic-first":
            critic = fitted["critic"]
    if "actor" in steering:
        fitted["actor"], measured = update.fit_actor(
            start["actor"], critic, task.beta, steering["actor"], task.turn
        )
        metrics |= measured

    report = task.answer(steps=len(rollout.steps.rewards), weights=fitted, metrics=metrics)
    if task.wants_moments:
        report = replace(report, warnings=rollout.warnings)
        report = with_moments(config, task, rollout.steps, report)
    return transformed(config, task, report)


def _work_for(config: Config, environments: Environments, task: Train) -> Work:
    """Return the round's rollout and update. They are made in the first turn, or if lost."""
    key = (task.round, task.client, *task.steering)
    received = task.round_start_weights if task.turn.number else task.weights
    if not received:
        if key not in environments.work:
            raise Forgotten
        return environments.work[key]
    first = replace(task, weights=received)
    policy = policy_from(config, first, task.round - 1)
    rollout = task.rollout or environments.rollout(first, policy)
    generators = {
        network: generator(config.seed, f"{network} shuffles", task.round, task.client)
        for network in task.steering
    }
    learner = learner_for(config, policy.spaces)
    samples = scaled(config, task, policy, rollout)
    update = learner.begin_update(received, samples, task.round, generators)
    work = rollout, rollout.metrics, update
    if not task.turn.last:
        environments.work = {k: kept for k, kept in environments.work.items() if k[0] == task.round}
        environments.work[key] = work
    return work


def calibrate(config: Config, environments: Environments, task: Calibrate) -> Report:
    """Run the first policy, only to measure the moments."""
    rollout = environments.rollout(task, policy_from(config, task, 0))
    report = task.answer(steps=len(rollout.steps.rewards), warnings=rollout.warnings)
    return transformed(config, task, with_moments(config, task, rollout.steps, report))


def collect(config: Config, environments: Environments, task: Collect) -> Report:
    """Give the steps themselves away, to the pooled learner."""
    rollout = environments.rollout(task, policy_from(config, task, task.round - 1))
    metrics = rollout.metrics
    steps = rollout.steps
    report = task.answer(steps=len(steps.rewards), metrics=metrics, rollout=rollout)
    report = replace(report, warnings=rollout.warnings)
    return with_moments(config, task, steps, report)
