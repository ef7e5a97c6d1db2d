"""Hold a site's exploration noise to its owner's cap, whatever weights it is sent."""

import math
from dataclasses import replace

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.errors import BadInput
from fedrac.core.spaces import Spaces
from fedrac.federation.messages import Report, Task
from fedrac.learners.models import model_for

CAPPED = "The policy asks for more noise than --max-noise allows, so it explores with less here."


def check_cap(config: Config, spaces: Spaces) -> None:
    if config.site.max_noise and (spaces.actions.choices or config.analysis.learner != "ppo"):
        raise BadInput("--max-noise is for PPO with continuous actions, which this run is not.")


def capped(config: Config, task: Task) -> Task:
    """The site both acts with the narrower policy and learns from it, so it stays on-policy."""
    if not (config.site.max_noise and task.spaces):
        return task
    check_cap(config, task.spaces)
    span = model_for(config, task.spaces).layouts["actor"]["log_std"].span
    most = math.log(config.site.max_noise)

    def narrowed(weights: Arrays) -> Arrays:
        if "actor" not in weights:
            return weights
        actor = weights["actor"].copy()
        actor[span] = np.minimum(actor[span], most)
        return weights | {"actor": actor}

    exploration = tuple(min(each, config.site.max_noise) for each in task.exploration)
    weights = narrowed(task.weights)
    anchor = narrowed(task.anchor)
    return replace(task, weights=weights, anchor=anchor, exploration=exploration)


def uncapped(report: Report, asked: Task, run: Task) -> Report:
    """The site's change, on the weights that it was sent. So its cap narrows no other site."""
    if run is asked or "actor" not in report.weights:
        return report
    taken = asked.weights["actor"] - run.weights["actor"]
    weights = report.weights | {"actor": report.weights["actor"] + taken}
    return replace(
        report, weights=weights, warnings=report.warnings + (CAPPED,) * taken.any().item()
    )
