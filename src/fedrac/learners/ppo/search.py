"""Decide, round by round, how hard the clients' actions are disturbed to find a reward.

Round 1 shows whether a search is needed: the state carries over from step to step, and yet the
rewards say nothing of it. The search then lasts until the critic can tell good states from bad.
"""

from collections.abc import Mapping

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.learners.advantages import correlation
from fedrac.learners.protocol import Metrics, RoundMetrics
from fedrac.rollouts.disturbance import DISTURBANCE
from fedrac.rollouts.trajectory import Trajectory

RECENT_STEPS = 10
LEAST_PERSISTENCE = 0.05  # about four standard errors, in a round of the default size
LASTING_STATE = 0.5  # below this persistence, a run of actions cannot lead anywhere
MOST_EARLY_ENDINGS = 0.5  # with more, the episodes' lengths are signal enough
GOOD_CRITIC = 0.3  # its explained variance
PATIENT_ROUNDS = 20  # before a search also follows the critic's guesses
LAST_ROUND = 40  # of a search that finds nothing
FADING = 0.7  # each round, once the search is over
FAINTEST = 1e-3

SEARCH = "search"
PERSISTENCES = "reward_persistence", "state_persistence"


def persistence_in(steps: Trajectory) -> Metrics:
    """Return how far the rewards, and the steadiest reading, follow from those just before.

    Both are correlations. A policy's noise is independent from step to step, so rewards can only
    persist through the state.
    """
    rewards = steps.rewards
    of_rewards = 0.0
    if len(rewards) > 2 * RECENT_STEPS and np.ptp(rewards):
        recent = np.convolve(rewards, np.ones(RECENT_STEPS), "valid")[:-1]
        of_rewards = correlation(rewards[RECENT_STEPS:], recent)
    before = steps.observations - steps.observations.mean(0)
    after = steps.next_observations - steps.next_observations.mean(0)
    spreads = np.sqrt((before**2).sum(0) * (after**2).sum(0))
    varies = np.ptp(steps.observations, axis=0) * spreads > 0
    of_state = np.max((before * after).sum(0)[varies] / spreads[varies], initial=0)
    return {"reward_persistence": of_rewards, "state_persistence": float(of_state)}


def is_last_resort(hyperparameters: Mapping[str, float], round_number: int) -> bool:
    """Return whether a search has gone on for so long that any lead is worth following."""
    return hyperparameters.get(DISTURBANCE) == 1 and round_number > PATIENT_ROUNDS


class Search:
    """Reads the search's part of PPO's memory at the coordinator, and works out the next.

    That is one strength for the fleet, or under `alone` one for each client. It is −1 before
    the first rollout, 1 during the search, and 0 if none was needed.
    """

    def __init__(self, config: Config, memory: Arrays) -> None:
        self._is_alone = config.federation.mode == "alone"
        learners = (config.population.clients or 1) if self._is_alone else 1
        self._strengths = memory.get(SEARCH, np.full(learners, -1.0))
        starts_at_random = config.federation.start == "random" and not config.start_from
        # Differential privacy releases none of the metrics that would end a search.
        self._is_on = config.ppo.search and starts_at_random and not config.privacy.epsilon

    def hyperparameters(self, client: int) -> Metrics:
        """Return the strength of `client`'s disturbance, if it has any."""
        strength = float(self._strengths[client if self._is_alone else 0])
        return {DISTURBANCE: strength} if self._is_on and strength > 0 else {}

    @property
    def was_needless(self) -> bool:
        """Return whether the first round has shown the fleet's rewards to be easy to find."""
        return self._is_on and not self._strengths.any()

    def next_memory(self, metrics: RoundMetrics) -> Arrays:
        """Return the memory after a round that gave these `metrics`."""
        if not self._is_on:
            return {}
        strengths = self._strengths.copy()
        measured = {c: metrics.of(c) for c in metrics.by_client} if self._is_alone else {0: metrics}
        for learner, own in measured.items():
            strengths[learner] = next_strength(float(strengths[learner]), own)
        return {SEARCH: strengths}


def next_strength(strength: float, metrics: RoundMetrics) -> float:
    """Return the disturbance's strength, after a round at `strength` that gave these `metrics`."""
    persistence = metrics.aggregate("reward_persistence")
    if strength < 0:
        ends_early = metrics.aggregate("early_terminations") > MOST_EARLY_ENDINGS
        has_signal = persistence > LEAST_PERSISTENCE or ends_early
        return float(metrics.aggregate("state_persistence") > LASTING_STATE and not has_signal)
    if strength == 0:
        return 0.0
    rewards_vary = persistence != 0
    has_found = rewards_vary and metrics.aggregate("explained_variance") > GOOD_CRITIC
    if strength < 1 or has_found or metrics.number > LAST_ROUND:
        return max(FAINTEST, FADING * strength)
    return 1.0
