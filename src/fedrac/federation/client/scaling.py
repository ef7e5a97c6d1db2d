"""Scale a client's raw steps by the statistics that it was sent, and measure new ones.

Wild readings are kept out of those moments, and samples in other units are noticed. Only the client
can do that: the coordinator sees moments, in which one wild reading looks like many.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedrac.config import Config
from fedrac.core.moments import WIDEST, Moments, Statistics
from fedrac.federation.outcomes import MAX_ANOMALIES, Anomaly, Report
from fedrac.federation.tasks import PolicyTask
from fedrac.learners.advantages import discounted_returns
from fedrac.learners.registry import learner_class, policy_of
from fedrac.models.policy import Policy, with_context
from fedrac.rollouts.trajectory import Rollout, Trajectory

FAINTEST = 300  # high, as a policy that has yet to find a prize earns very little too
WILD_REWARD = (
    "a reward took a value far from all its others. It is kept out of the rewards' scale. "
    "Check what the reward is worked out from."
)

FEWEST_SAMPLES = 8
TAIL = 0.01  # the share at either end that is not in the bulk
PLAINLY = 30  # a factor that no mere difference between clients gives
GLITCH_IN_A_CONSTANT = 1000  # times its size. It is high, since a force may well leap from rest


def policy_from(config: Config, task: PolicyTask, rounds_done: int) -> Policy:
    """Return the policy that `task` brings, with the client's context built in."""
    policy = policy_of(config, task.spaces, task.weights["actor"], task.statistics, rounds_done)
    return with_context(policy, task.context)


def scaled(config: Config, task: PolicyTask, policy: Policy, rollout: Rollout) -> Rollout:
    """Return the rollout as the networks see it: normalised, and with its context."""
    steps = rollout.steps
    mdp = rollout.mdp
    scale = reward_scale(config, task, rollout.steps)
    limit = config.ppo.reward_clip or np.inf
    seen = steps._replace(
        observations=rollout.inputs(policy.normalise(steps.observations)),
        next_observations=rollout.inputs(policy.normalise(steps.next_observations)),
        rewards=(steps.rewards / scale).clip(-limit, limit),
    )
    return rollout._replace(steps=seen, mdp=mdp and mdp._replace(rewards=mdp.rewards / scale))


def reward_scale(config: Config, task: PolicyTask, steps: Trajectory) -> float:
    """Return the shared scale, or this rollout's own where its rewards are of another size.

    Far larger rewards would drown the other clients' updates, and far smaller ones teach nothing.
    """
    if not config.ppo.normalise_rewards:
        return 1.0
    shared = task.statistics.returns
    own = Moments.of(_earnings(config, steps))
    sent = float(shared.scale)
    if not own.has_scale:
        return sent if shared.has_scale else abs(float(own.mean)) or sent
    is_other_size = not sent / FAINTEST <= own.scale <= WIDEST * sent
    return float(own.scale) if is_other_size or not shared.has_scale else sent


def with_moments(config: Config, task: PolicyTask, steps: Trajectory, report: Report) -> Report:
    """Return `report` with the moments of `steps`, and any anomalies in those that are used."""
    replays = learner_class(config).replays
    is_under_way = replays and task.round > 1
    shared = task.statistics.observations
    observations, odd = observation_moments(steps.observations, shared, is_under_way)
    rewards = winsorised_rewards(steps.rewards, steps.terminated, task.statistics.returns)
    earnings = _earnings(config, steps._replace(rewards=rewards))
    ppo = config.ppo
    if replays:  # a joint can rest for the whole of so short a rollout
        odd = [each for each in odd if each.kind != "tiny"]
    anomalies = odd if ppo.normalise_observations else []
    anomalies += (
        reward_anomalies(earnings, task.statistics.returns) if ppo.normalise_rewards else []
    )
    is_wild = ppo.normalise_rewards and rewards is not steps.rewards
    return replace(
        report,
        statistics=Statistics(observations, Moments.of(earnings)),
        anomalies=tuple(anomalies[:MAX_ANOMALIES]),
        warnings=(*report.warnings, WILD_REWARD) if is_wild else report.warnings,
    )


def _earnings(config: Config, steps: Trajectory) -> np.ndarray:
    """Return the rewards or the discounted returns: whichever sets the rewards' scale."""
    per_step = learner_class(config).replays or config.ppo.reward_scale == "per-step"
    return steps.rewards if per_step else discounted_returns(steps, config.ppo.gamma)


def observation_moments(
    seen: np.ndarray, shared: Moments, is_under_way: bool = False
) -> tuple[Moments, list[Anomaly]]:
    """Return the moments of `seen`, with wild readings clipped, and what is odd in them.

    A reading is wild if it lies WIDEST times the bulk's width, and as many of the shared
    deviations, outside the bulk. With `is_under_way`, the steps may begin amid an episode.
    """
    moments = Moments.of(seen)
    low = seen.min(0)
    high = seen.max(0)
    deviations = np.where(shared.has_scale, shared.scale, 0)
    farthest = np.maximum(high - shared.mean, shared.mean - low)
    suspect = (farthest > WIDEST * deviations) & (shared.has_scale | (high > low))
    anomalies = list(_tiny(seen, np.maximum(high, -low), shared))
    suspect &= len(seen) >= FEWEST_SAMPLES
    for reading in suspect.nonzero()[0].tolist():
        values = np.sort(seen[:, reading]).astype(np.float64)
        deviation = deviations[reading]
        if (winsorised := _winsorised(values, deviation)) is not values:
            moments.mean[reading] = winsorised.mean()
            moments.variance[reading] = winsorised.var()
        if _glitches(values, deviation).size or _glitches(-values[::-1], deviation).size:
            anomalies.append(Anomaly("glitch", reading))
        centred = seen[:, reading] - shared.mean[reading]
        if deviation and _is_far(centred / deviation, is_under_way):
            anomalies.append(Anomaly("far", reading))
    return moments, anomalies


def reward_anomalies(returns: np.ndarray, shared: Moments) -> list[Anomaly]:
    far = shared.has_scale and np.median(abs(returns - shared.mean)) > PLAINLY * shared.scale
    return [Anomaly("rewards")] if far else []


def winsorised_rewards(rewards: np.ndarray, terminated: np.ndarray, shared: Moments) -> np.ndarray:
    """Return `rewards` itself, or a copy in which the few wild ones are clipped.

    A rare prize is often hundreds of times the other rewards, so a wild one has to be more. One
    that ends its episode is a prize or a penalty, however large it is.
    """
    if len(rewards) < FEWEST_SAMPLES:
        return rewards
    ordered = np.sort(rewards)
    tail = max(1, int(TAIL * len(rewards)))
    low = ordered[tail]
    high = ordered[-1 - tail]
    usual = max(high - low, abs(low), abs(high), float(shared.scale) if shared.has_scale else 0)
    if not usual:  # there is nothing to call a reward wild by
        return rewards
    winsorised = np.where(terminated, rewards, _clipped(rewards, low, high, PLAINLY**2 * usual))
    return rewards if np.array_equal(winsorised, rewards) else winsorised


def _winsorised(values: np.ndarray, deviation: float) -> np.ndarray:
    """Clip the wild ones among the sorted `values`, which may be a flag that is seldom raised."""
    low = -_top_of_bulk(-values[::-1], deviation)
    high = _top_of_bulk(values, deviation)
    if high > low:
        return _clipped(values, low, high, WIDEST * max(deviation, high - low))
    return _clipped(values, low, high, _leap_from_a_constant(high, deviation))


def _leap_from_a_constant(constant: float, deviation: float) -> float:
    """Return how far a resting reading must leap to be a glitch. From a mere 0, none is too far."""
    return GLITCH_IN_A_CONSTANT * max(abs(constant), deviation) or np.inf


def _clipped(values: np.ndarray, low: float, high: float, margin: float) -> np.ndarray:
    wild = (values < low - margin) | (values > high + margin)
    return np.where(wild, values.clip(low, high), values) if wild.any() else values


def _top_of_bulk(values: np.ndarray, deviation: float) -> float:
    """Below the tail of the sorted `values`, and below a burst of much the same glitch.

    That is how a sensor's code for an error looks. A force that comes and goes varies more.
    """
    glitches = _glitches(values, deviation)
    tail = max(1, int(TAIL * len(values)))
    below = values[-1 - len(glitches)]
    is_burst = len(glitches) > tail and np.ptp(glitches) < glitches[0] - below
    return below if is_burst else values[-1 - tail]


def _glitches(values: np.ndarray, deviation: float) -> np.ndarray:
    """Return the highest of the sorted `values` if they stand apart, as no long tail does."""
    low, high = _quartiles(values)
    tail = values[-1 - len(values) // 4 :]
    usual = np.maximum(tail[:-1] - low, deviation)
    least = _leap_from_a_constant(high, deviation) if high == low else 0
    gaps = np.diff(tail) > np.maximum(PLAINLY * usual, least)
    return tail[1:][np.logical_or.accumulate(gaps)]


def _is_far(readings: np.ndarray, is_under_way: bool) -> bool:
    """Return whether `readings`, in order and in the fleet's deviations, seem to be in other units.

    One that begins as the others' do and moves away in small steps is not. A robot that has
    fallen over gives such a reading.
    """
    distance = max(map(abs, _quartiles(np.sort(readings))))
    begins_near = is_under_way or abs(readings[0]) < WIDEST / 2
    has_wandered = begins_near and distance < WIDEST**2 and np.median(abs(np.diff(readings))) < 1
    return distance > WIDEST and not has_wandered


def _tiny(seen: np.ndarray, largest: np.ndarray, shared: Moments) -> Iterator[Anomaly]:
    """Readings that vary all the time, yet never come near the size of the others' readings."""
    small = (
        shared.has_scale & (largest > 0) & (PLAINLY * largest < np.hypot(shared.mean, shared.scale))
    )
    for reading in small.nonzero()[0].tolist():
        low, high = _quartiles(np.sort(seen[:, reading]))
        if high > low:
            yield Anomaly("tiny", reading)


def _quartiles(values: np.ndarray) -> tuple[float, float]:
    return values[len(values) // 4], values[-1 - len(values) // 4]
