"""The client's half of Algorithm 1: learn from its own steps, in the given order."""

from fedrac.analysis.learner import AnalysedLesson
from fedrac.analysis.networks import AnalysedNetworks
from fedrac.arrays import Arrays
from fedrac.config import Config
from fedrac.federation.messages import Task
from fedrac.federation.model import networks_for
from fedrac.moments import Moments, Statistics
from fedrac.policy import Policy
from fedrac.ppo.advantages import discounted_returns
from fedrac.ppo.learner import Lesson
from fedrac.seeds import generator
from fedrac.steps import Rollout, Steps


def learn(
    config: Config, lesson: Lesson | AnalysedLesson, task: Task
) -> tuple[Arrays, dict[str, float]]:
    """Fit the networks that the task steers: both, or one in each half of a two-stage round.

    The networks share no weights, so the order of the two calls would change nothing. The order
    is only this: which critic gives the actor its advantages.
    """
    fitted: Arrays = {}
    metrics: dict[str, float] = {}
    critic = task.weights["critic"]
    if "critic" in task.steering:
        shuffles = generator(config.seed, "critic shuffles", task.round, task.client)
        fitted["critic"], metrics = lesson.fit_critic(task.steering["critic"], shuffles)
        if config.federation.order == "critic-first":
            critic = fitted["critic"]
    if "actor" in task.steering:
        shuffles = generator(config.seed, "actor shuffles", task.round, task.client)
        fitted["actor"], more = lesson.fit_actor(
            critic, task.beta, task.steering["actor"], shuffles
        )
        metrics |= more
    return fitted, metrics


def lesson_from(
    config: Config, task: Task, policy: Policy, rollout: Rollout
) -> Lesson | AnalysedLesson:
    """Scale the raw steps as the networks see them, and hand them to the learner."""
    steps, scale = rollout.steps, reward_scale(config, task)
    seen = steps._replace(
        observations=policy.normalise(steps.observations),
        next_observations=policy.normalise(steps.next_observations),
        rewards=steps.rewards / scale,
    )
    networks = networks_for(config, policy.spaces)
    if isinstance(networks, AnalysedNetworks):
        mdp = rollout.mdp and rollout.mdp._replace(rewards=rollout.mdp.rewards / scale)
        return AnalysedLesson(networks, task.weights, seen, task.round, mdp)
    return Lesson(networks, task.weights, seen, task.round)


def reward_scale(config: Config, task: Task) -> float:
    assert task.statistics
    return float(task.statistics.returns.scale) if config.ppo.normalise_rewards else 1.0


def moments_of(config: Config, steps: Steps) -> Statistics:
    returns = discounted_returns(steps, config.ppo.gamma)
    return Statistics(Moments.of(steps.observations), Moments.of(returns))


def joined(rollouts: list[Rollout]) -> Rollout:
    steps = Steps.joined(rollout.steps for rollout in rollouts)
    episodes = [episode for rollout in rollouts for episode in rollout.episodes]
    return Rollout(steps, episodes, rollouts[0].mdp)
