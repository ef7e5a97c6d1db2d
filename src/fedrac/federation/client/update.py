"""The client's half of Algorithm 1: collect steps, and learn from them in the given order."""

from collections.abc import Callable

import numpy as np

from fedrac.config import Config
from fedrac.core.seeds import generator
from fedrac.federation.client.environments import Environments
from fedrac.federation.client.scaling import policy_in, scaled, with_moments
from fedrac.federation.client.transform import transformed
from fedrac.federation.messages import Report, Task
from fedrac.learners.analysed.update import AnalysedUpdate
from fedrac.learners.models import model_for
from fedrac.learners.ppo.update import PPOUpdate
from fedrac.learners.protocol import LocalUpdate
from fedrac.rollouts.steps import episode_metrics

LEARNERS: dict[str, Callable[..., LocalUpdate]] = {"ppo": PPOUpdate, "analysed": AnalysedUpdate}


@np.errstate(all="ignore")  # the coordinator names a divergence
def local_update(config: Config, environments: Environments, task: Task) -> Report:
    """Run the received actor, and fit the networks that `task` steers.

    The networks share no weights, so the sequence of the two fits changes nothing. The update
    order is only this: which critic gives the actor its advantages.
    """
    policy = policy_in(config, task, task.round - 1)
    rollout = task.rollout or environments.rollout(task, policy)
    model, data = model_for(config, policy.spaces), scaled(config, task, policy, rollout)
    update = LEARNERS[config.analysis.learner](model, task.weights, data, task.round)

    fitted, metrics, critic = {}, episode_metrics(rollout.episodes), task.weights["critic"]
    if "critic" in task.steering:
        shuffles = generator(config.seed, "critic shuffles", task.round, task.client)
        fitted["critic"], measured = update.fit_critic(task.steering["critic"], shuffles)
        metrics |= measured
        if config.federation.order == "critic-first":
            critic = fitted["critic"]
    if "actor" in task.steering:
        shuffles = generator(config.seed, "actor shuffles", task.round, task.client)
        fitted["actor"], measured = update.fit_actor(
            critic, task.beta, task.steering["actor"], shuffles
        )
        metrics |= measured

    report = task.answer(steps=len(rollout.steps.rewards), weights=fitted, metrics=metrics)
    if task.last:
        report = with_moments(config, task, rollout.steps, report)
    return transformed(config, task, report)


def calibrate(config: Config, environments: Environments, task: Task) -> Report:
    """Run the first policy, only to measure the moments."""
    steps = environments.rollout(task, policy_in(config, task, 0)).steps
    report = with_moments(config, task, steps, task.answer(steps=len(steps.rewards)))
    return transformed(config, task, report)


def collect(config: Config, environments: Environments, task: Task) -> Report:
    """Give the steps themselves away, to the pooled learner."""
    rollout = environments.rollout(task, policy_in(config, task, task.round - 1))
    metrics, steps = episode_metrics(rollout.episodes), rollout.steps
    report = task.answer(steps=len(steps.rewards), metrics=metrics, rollout=rollout)
    return with_moments(config, task, steps, report)
