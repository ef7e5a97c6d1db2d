"""A client's half of a start from the controller: demonstrate it, and fit the networks to that."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.core.moments import Moments
from fedrac.core.seeds import generator, reset_seed
from fedrac.core.spaces.actions import Actions, BoxActions
from fedrac.federation.client.environments import Environments, Work
from fedrac.federation.client.scaling import policy_from, scaled, with_moments
from fedrac.federation.client.transform import transformed
from fedrac.federation.client.update import fit_networks
from fedrac.federation.outcomes import Report
from fedrac.federation.start_tasks import Demonstrate, Imitate, ReadLog
from fedrac.imitation.learner import ImitationLearner
from fedrac.imitation.trials import usual_rollout
from fedrac.imitation.update import returns_to_go
from fedrac.learners.protocol import ClientRound
from fedrac.rollouts.demonstration import demonstration
from fedrac.rollouts.trajectory import BadStep, Rollout

SIZE_SHARE = 0.2  # of a steady action's size, this much counts as its scale
DEVIATIONS_IN_THE_BULK = 2.56  # of a normal distribution, from its 10th percentile to its 90th
AT_REST = 10  # an action has settled if it has swung so many times its scale, to either side
SWING_SHARE = 0.5  # of its widest swing, this much then counts as its scale
UNKNOWN_SCALE = 0.4  # of an action that always rests at zero or at a bound
ROUNDING = 1e-12


def demonstrate(config: Config, environments: Environments, task: Demonstrate) -> Report:
    """Let the controller drive, and report only moments and what it earned."""
    if any(task.exploration):
        rollout = _rollout(config, environments, task)
        environments.demonstrations[task.client] = task.exploration, rollout
    else:
        rollout = usual_rollout(environments, task)
    return _described(config, task, rollout)


def describe_log(config: Config, environments: Environments, task: ReadLog) -> Report:
    """Report only the moments of the client's log. No step is taken."""
    if not (log := environments.log(task)):
        return task.answer()
    report = _described(config, task, log)
    return replace(report, warnings=report.warnings + log.warnings)


def _described(config: Config, task: Demonstrate, rollout: Rollout) -> Report:
    steps = rollout.steps
    count = len(steps.rewards)
    metrics = rollout.metrics | {"mean_value": float(returns_to_go(steps, config.ppo.gamma).mean())}
    logarithms = np.log(scales_of(task.spaces.env_actions, _unguarded_actions(rollout)))
    report = task.answer(
        steps=count,
        metrics=metrics,
        actions=Moments.of(steps.raw_actions),
        log_scales=Moments(count, logarithms, np.zeros_like(logarithms)),
    )
    return transformed(config, task, with_moments(config, task, steps, report))


def _unguarded_actions(rollout: Rollout) -> np.ndarray:
    """Return the actions of the steps at which noise could act, or all if there are none."""
    if rollout.imposed is None or rollout.imposed.all():
        return rollout.steps.raw_actions
    return rollout.steps.raw_actions[~rollout.imposed]


def scales_of(actions: Actions, raw_actions: np.ndarray) -> np.ndarray:
    """Return the size of what a controller does with each part of an action, in half ranges.

    That is how much it usually varies, so that a rare large dose does not count. For a steady one
    it is a share of the way to zero, or to a nearer bound. For a regulator that mostly rests, it is
    a share of its widest swing. Choices have no scale, and get 1.
    """
    if not isinstance(actions, BoxActions):
        return np.ones(raw_actions.shape[1])
    low, usual, high = np.quantile(raw_actions, [0.1, 0.5, 0.9], axis=0)
    size = abs(usual - actions.encode(np.zeros(actions.outputs)))
    size = np.where(actions.bounded, np.minimum(size, 1 - abs(usual)), size)
    scales = np.maximum((high - low) / DEVIATIONS_IN_THE_BULK, SIZE_SHARE * size)
    swings = np.array([usual - raw_actions.min(0), raw_actions.max(0) - usual])
    has_settled = swings.min(0) > AT_REST * scales + ROUNDING
    scales = np.where(has_settled, SWING_SHARE * swings.max(0), scales)
    for fallback in (raw_actions.std(0), UNKNOWN_SCALE):
        scales = np.where(scales > ROUNDING, scales, fallback)
    return scales


@np.errstate(all="ignore")  # the coordinator names a divergence
def imitate(config: Config, environments: Environments, task: Imitate) -> Report:
    """Take one exchange's step on both networks."""
    work = _work_for(config, environments, task)
    changes, metrics = fit_networks(config, work, task)
    report = task.answer(steps=len(work.rollout.steps.rewards), changes=changes, metrics=metrics)
    return transformed(config, task, report)


def _work_for(config: Config, environments: Environments, task: Imitate) -> Work:
    """Return the client's update. A lost demonstration is collected again, to the same bits."""
    exploration, held = environments.demonstrations.get(task.client, ((), None))
    if held is None or exploration != task.exploration:
        is_logged = config.federation.start == "logs"
        held = environments.log(task) if is_logged else _rollout(config, environments, task)
    if held is None:
        raise BadStep("its log is gone")
    if isinstance(held, Rollout):
        samples = scaled(config, task, policy_from(config, task, 0), held)
        learner = ImitationLearner(config, task.spaces, task.actions, np.array(task.exploration))
        update = learner.begin_update(
            ClientRound(config.seed, 0, task.client, task.weights, samples)
        )
        held = Work(task.weights, samples, {}, update)
        environments.demonstrations[task.client] = task.exploration, held
    return held


def _rollout(config: Config, environments: Environments, task: Demonstrate | Imitate) -> Rollout:
    """Return a demonstration with the task's noise."""
    policy = policy_from(config, task, 0)
    rng = generator(config.seed, "start noise", 0, task.client)
    seed = reset_seed(config.seed, "start", 0, task.client)

    def collect(simulator: Any, steps: int) -> Rollout:
        return demonstration(simulator, policy, task.exploration, rng, steps, seed)

    return environments.afresh(task, collect, environments.open)
