"""A client's half of a start from the controller: demonstrate it, and fit the networks to that."""

from dataclasses import replace

import numpy as np

from fedrac.config import Config
from fedrac.core.moments import Moments
from fedrac.core.seeds import generator, reset_seed
from fedrac.federation.client.environments import Environments, Work
from fedrac.federation.client.scaling import policy_from, scaled, with_moments
from fedrac.federation.client.transform import transformed
from fedrac.federation.client.update import fit_networks
from fedrac.federation.outcomes import Report
from fedrac.federation.tasks import Demonstrate, Imitate, ReadLog
from fedrac.imitation.learner import ImitationLearner
from fedrac.imitation.update import returns_to_go
from fedrac.learners.protocol import ClientRound
from fedrac.models.built_in import silenced
from fedrac.rollouts.controlled import demonstration
from fedrac.rollouts.simulator import Simulator
from fedrac.rollouts.trajectory import BadStep, Rollout


def demonstrate(config: Config, environments: Environments, task: Demonstrate) -> Report:
    """Let the controller or its imitation drive, and report only moments and what it earned."""
    rollout = _rollout(config, environments, task)
    if task.player == "controller":
        environments.demonstrations[task.client] = task.exploration, rollout
    return _described(config, task, rollout)


def describe_log(config: Config, environments: Environments, task: ReadLog) -> Report:
    """Report only the moments of the client's log. No step is taken."""
    if not (log := environments.log(task)):
        return task.answer()
    report = _described(config, task, log)
    return replace(report, warnings=report.warnings + log.warnings)


def _described(config: Config, task: Demonstrate, rollout: Rollout) -> Report:
    steps = rollout.steps
    metrics = rollout.metrics | {"mean_reward": float(steps.rewards.mean())}
    metrics["mean_value"] = float(returns_to_go(steps, config.ppo.gamma).mean())
    report = task.answer(
        steps=len(steps.rewards), metrics=metrics, actions=Moments.of(steps.raw_actions)
    )
    return transformed(config, task, with_moments(config, task, steps, report))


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
    """Return a demonstration, on the same episodes whoever drives and however it explores."""
    policy = policy_from(config, task, 0)
    rng = generator(config.seed, "start noise", 0, task.client)
    seed = reset_seed(config.seed, "start", 0, task.client)

    def collect(simulator: Simulator, steps: int) -> Rollout:
        if task.player == "policy":
            return simulator.collect(policy, policy.noise(rng, steps), seed)
        silent = replace(policy, network=silenced(policy.network))
        return demonstration(simulator, silent, task.exploration, steps, rng, seed)

    return environments.afresh(task, collect, environments.open)
