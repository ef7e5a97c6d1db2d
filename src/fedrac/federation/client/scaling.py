"""Scale a client's raw steps by the statistics that it was sent, and measure new ones."""

from fedrac.config import Config
from fedrac.core.moments import Moments, Statistics
from fedrac.federation.messages import Task
from fedrac.learners.advantages import discounted_returns
from fedrac.learners.models import policy_of
from fedrac.models.policy import Policy
from fedrac.rollouts.steps import Rollout, Steps


def policy_in(config: Config, task: Task, rounds_done: int) -> Policy:
    assert task.spaces and task.statistics
    return policy_of(config, task.spaces, task.weights["actor"], task.statistics, rounds_done)


def scaled(config: Config, task: Task, policy: Policy, rollout: Rollout) -> Rollout:
    """The rollout as the networks see it."""
    (steps, episodes, mdp), scale = rollout, reward_scale(config, task)
    seen = steps._replace(
        observations=policy.normalise(steps.observations),
        next_observations=policy.normalise(steps.next_observations),
        rewards=steps.rewards / scale,
    )
    return Rollout(seen, episodes, mdp and mdp._replace(rewards=mdp.rewards / scale))


def reward_scale(config: Config, task: Task) -> float:
    assert task.statistics
    return float(task.statistics.returns.scale) if config.ppo.normalise_rewards else 1.0


def moments_of(config: Config, steps: Steps) -> Statistics:
    returns = discounted_returns(steps, config.ppo.gamma)
    return Statistics(Moments.of(steps.observations), Moments.of(returns))
