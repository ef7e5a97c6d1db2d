"""Hold a site's exploration noise to its owner's cap, whatever weights it is sent."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.errors import BadInput
from fedrac.core.spaces import Spaces
from fedrac.federation.outcomes import Report
from fedrac.federation.start_tasks import StartTask
from fedrac.federation.tasks import PolicyTask, RolloutTask, SomeTask, Task, Train
from fedrac.learners.registry import learner_for
from fedrac.models.policy import Policy
from fedrac.rollouts.disturbance import DISTURBANCE

CAPPED = "The policy asks for more noise than --max-noise allows, so it explores with less here."


def check_cap(config: Config, spaces: Spaces) -> None:
    is_built_in = config.uses_ppo or config.uses_sac
    if config.site.max_noise and (spaces.actions.choices or not is_built_in):
        raise BadInput(
            "--max-noise is for PPO or SAC with continuous actions, which this run is not."
        )


def capped(config: Config, task: SomeTask) -> SomeTask:
    """Return `task` with its noise cut to the site's cap, and with no disturbance.

    The site both acts with the narrower policy and learns from it, so it stays on-policy. It
    reports only its change, so its cap narrows no other site's noise.
    """
    cap = config.site.max_noise
    most_std = config.most_std
    if not (cap and most_std and isinstance(task, PolicyTask)):
        return task
    check_cap(config, task.spaces)
    if config.uses_sac and isinstance(task, Train):  # it learns off-policy: see `with_capped_noise`
        return task
    span = learner_for(config, task.spaces).layouts["actor"]["log_std"].span

    def narrowed(weights: Arrays) -> Arrays:
        if "actor" not in weights:
            return weights
        actor = weights["actor"].copy()
        actor[span] = np.minimum(actor[span], math.log(most_std))
        return weights | {"actor": actor}

    changes: dict[str, Any] = {"weights": narrowed(task.weights)}
    if isinstance(task, RolloutTask):
        changes["hyperparameters"] = {**task.hyperparameters, DISTURBANCE: 0.0}
    if isinstance(task, Train):
        changes["round_start_weights"] = narrowed(task.round_start_weights)
    if isinstance(task, StartTask):
        changes["exploration"] = tuple(min(each, cap) for each in task.exploration)
    return replace(task, **changes)


def with_capped_noise(config: Config, policy: Policy) -> Policy:
    """Return `policy` with its noise cut to any cap of the site's."""
    if not config.most_std:
        return policy
    log_std = np.minimum(policy.log_std, np.float32(math.log(config.most_std)))
    return replace(policy, network=replace(policy.network, log_std=log_std))


def with_cap_warning(report: Report, asked: Task, run: Task) -> Report:
    """Return `report` with a warning for the site's owner, if the cap has narrowed its training.

    Args:
        report: The report on `run`.
        asked: The task as it was sent.
        run: The task as `capped` left it.
    """
    if run is asked or "actor" not in report.changes:
        return report
    assert isinstance(asked, PolicyTask) and isinstance(run, PolicyTask)
    if np.array_equal(asked.weights["actor"], run.weights["actor"]):
        return report
    return replace(report, warnings=(*report.warnings, CAPPED))
