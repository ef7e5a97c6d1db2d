"""The client's half of Algorithm 1: collect steps, and fit the critic and the actor to them."""

from dataclasses import replace

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.errors import BadInput
from fedrac.core.spaces.actions import BoxActions
from fedrac.federation.client.environments import Environments, Work
from fedrac.federation.client.noise import capped, with_capped_noise
from fedrac.federation.client.scaling import policy_from, scaled, with_moments
from fedrac.federation.client.transform import STATE, transformed
from fedrac.federation.outcomes import Report, sign_of_divergence
from fedrac.federation.tasks import Calibrate, Collect, PolicyTask, Train
from fedrac.learners.limits import needs_controllers_episodes
from fedrac.learners.protocol import ClientRound, Fit, Metrics, Raw
from fedrac.learners.registry import keeps_client_state, learner_for
from fedrac.models.policy import Policy
from fedrac.rollouts.trajectory import Episode, Rollout

SMALL_NOISE = 0.25  # in halves of an action's range: above any that a start from a controller has


class Forgotten(Exception):
    """A later exchange has come to a process that did not see the first."""


@np.errstate(all="ignore")  # the coordinator names a divergence
def local_update(config: Config, environments: Environments, task: Train) -> Report:
    """Run the received actor, and take this exchange's steps on the networks that `task` names.

    Args:
        config: The run's settings, with any that are this client's own.
        environments: Collects the client's steps, and holds them between exchanges.
        task: Brings the networks and the shared statistics.

    Returns:
        The networks' changes, the metrics and, if the task wants them, the rollout's moments.
    """
    work = _work_for(config, environments, task)
    changes, measured = fit_networks(config, work, task)
    if config.federation.local_rollouts > 1:
        work, changes, measured = _go_on_alone(config, environments, task, work, changes, measured)
    steps = work.rollout.steps
    metrics = work.metrics | measured
    report = task.answer(steps=len(steps.rewards), changes=changes, metrics=metrics)
    if task.wants_moments:
        report = replace(report, warnings=work.rollout.warnings)
        report = with_moments(config, task, steps, report)
    if task.ends_round or task.rollout:
        report = replace(report, client_state=_client_state(config, environments, task, work))
    return transformed(config, task, report)


def fit_networks(config: Config, work: Work, task: PolicyTask) -> tuple[Arrays, Metrics]:
    """Fit the critic and then the actor, and return how each has changed, and the metrics.

    The paper's update order only picks the critic that gives the actor its advantages. Under
    "actor-first", FedRAC, it is the global one as received, which is the same as fitting the actor
    first. Under "critic-first" it is the one that this client has just fitted.

    Args:
        config: Says the order.
        work: Has the learner's update for this round, and the networks as the round began.
        task: Says which networks to fit, and from which weights.
    """
    changes = {}
    metrics: Metrics = {}
    teachers = dict(work.received)
    for network in sorted(task.steering, key=lambda name: name == "actor"):
        fitted, measured = _fit(work, task, network, teachers)
        if network in task.networks:
            changes[network] = np.subtract(fitted, task.weights[network], dtype=np.float32)
            metrics |= measured
        if config.federation.order == "critic-first":
            teachers[network] = fitted
    return changes, metrics


def _go_on_alone(
    config: Config,
    environments: Environments,
    task: Train,
    work: Work,
    changes: Arrays,
    measured: Metrics,
) -> tuple[Work, Arrays, Metrics]:
    """Take the round's other local rollouts, each with the networks that the last one left.

    Args:
        config: The run's settings.
        environments: Collects the client's steps.
        task: The round's, with the global networks.
        work: That of the first rollout.
        changes: What the fits to it changed.
        measured: Their metrics.

    Returns:
        The last work with the steps of all rollouts, the whole changes, and the last fits' metrics.
    """
    learner = learner_for(config, task.spaces)
    rollouts = [work.rollout]
    local = task
    for number in range(1, config.federation.local_rollouts):
        if sign_of_divergence(changes, measured):  # such a policy must not act
            break
        local = replace(
            local,
            weights={name: task.weights[name] + change for name, change in changes.items()},
            hyperparameters=learner.after_local_rollout(
                local.hyperparameters, measured, task.round
            ),
            client_state=_client_state(config, environments, task, work),
            rollout_number=number,
        )
        local = capped(config, local)
        work = _new_work(config, environments, local, global_weights=task.weights)
        further, measured = fit_networks(config, work, local)
        changes = {
            name: local.weights[name] - task.weights[name] + x for name, x in further.items()
        }
        rollouts.append(work.rollout)
    joined = Rollout.joined(rollouts)
    return replace(work, rollout=joined, metrics=joined.metrics), changes, measured


def _fit(work: Work, task: PolicyTask, network: str, teachers: Arrays) -> Fit:
    """Take this exchange's steps on a network. One that is averaged once is fitted only once."""
    if network in work.whole_fits:
        return work.whole_fits[network]
    is_whole = network in task.averaged_once
    start = work.received[network] if is_whole else task.weights[network]
    steering = task.steering[network]
    exchange = task.exchange_for(network)
    fitted, measured = work.update.fit(network, start.copy(), teachers, steering, exchange)
    if np.shape(fitted) != start.shape:
        raise BadInput(f"The learner's fit() should return the {network} in the shape of start.")
    if is_whole:
        work.whole_fits[network] = fitted, measured
    return fitted, measured


def _work_for(config: Config, environments: Environments, task: Train) -> Work:
    """Return the round's rollout and update. They are made in the first exchange, or if lost."""
    key = (task.round, task.client, *task.steering)
    received = task.round_start_weights if task.exchange.number else task.weights
    if not received:
        if key not in environments.work:
            raise Forgotten
        return environments.work[key]
    is_kept = not task.exchange.last
    if is_kept:  # the last round's go first, so that two rounds are never in memory together
        environments.work = {k: kept for k, kept in environments.work.items() if k[0] == task.round}
    work = _new_work(config, environments, replace(task, weights=received), global_weights={})
    if is_kept:
        environments.work[key] = work
    return work


def _new_work(
    config: Config, environments: Environments, task: Train, global_weights: Arrays
) -> Work:
    """Collect a rollout with the task's networks, and begin the learner's update on it."""
    policy = with_capped_noise(config, policy_from(config, task, task.round - 1))
    controllers_episodes = _controllers_episodes(config, environments, task, policy)
    rollout = task.rollout or environments.rollout(task, policy)
    learner = learner_for(config, policy.spaces)
    if log := environments.log(task) if learner.replays else None:
        rollout = rollout._replace(warnings=rollout.warnings + log.warnings)
    this_round = ClientRound(
        config.seed,
        task.round,
        task.client,
        task.weights,
        scaled(config, task, policy, rollout),
        task.hyperparameters,
        {name: x for name, x in task.client_state.items() if not name.startswith(f"{STATE}/")},
        task.from_strategy,
        task.rollout_number,
        global_weights,
        Raw(rollout, policy.normalise, task.statistics.returns, log),
        task.steering,
        controllers_episodes,
    )
    return Work(task.weights, rollout, rollout.metrics, learner.begin_update(this_round))


def _controllers_episodes(
    config: Config, environments: Environments, task: Train, policy: Policy
) -> list[Episode]:
    """Return the episodes whose tallies are a client's limits, if it has yet to measure those.

    The controller gets the policy's noise if that is small, as training's own episodes have it too.
    """
    if not needs_controllers_episodes(config, task.client_state):
        return []
    noise = np.exp(policy.log_std) * (policy.spaces.correction or 1)
    is_small = isinstance(policy.spaces.actions, BoxActions) and noise.max() < SMALL_NOISE
    key = task.round, task.client
    if key not in environments.controllers_rollouts:  # a site that falls behind is asked twice
        if config.site.folder:
            environments.close()  # a site holds only one
        played = environments.controllers_rollout(task, noise.tolist() if is_small else [])
        environments.controllers_rollouts = {key: played}
    rollout = environments.controllers_rollouts[key]
    environments.trial_steps += len(rollout.steps.rewards)
    return rollout.episodes


def _client_state(config: Config, environments: Environments, task: Train, work: Work) -> Arrays:
    state = work.update.client_state()
    if state and not keeps_client_state(config):
        raise BadInput("The learner has a client_state(), so set its keeps_client_state = True.")
    return state if task.rollout else state | environments.notes_on_episode(task.client)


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
    notes = environments.notes_on_episode(task.client)
    report = replace(report, warnings=rollout.warnings, client_state=notes)
    return with_moments(config, task, steps, report)
