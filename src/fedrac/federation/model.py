"""The networks that the settings ask for, and the policy that their weights make."""

import numpy as np

from fedrac.analysis.networks import AnalysedNetworks
from fedrac.config import Config
from fedrac.moments import Statistics
from fedrac.policy import Normaliser, Policy
from fedrac.ppo.networks import Perceptrons
from fedrac.spaces import Spaces


def networks_for(config: Config, spaces: Spaces) -> Perceptrons | AnalysedNetworks:
    if config.analysis.learner == "analysed":
        return AnalysedNetworks(config, spaces)
    return Perceptrons(config.ppo, spaces)


def policy_of(
    config: Config, spaces: Spaces, actor: np.ndarray, statistics: Statistics, rounds_done: int
) -> Policy:
    networks = networks_for(config, spaces)
    layers, log_std = networks.behaviour(actor, rounds_done)
    return Policy(spaces, _normaliser(config, statistics, networks.normalises), layers, log_std)


def _normaliser(config: Config, statistics: Statistics, active: bool) -> Normaliser:
    seen = statistics.observations
    parts = seen.mean, seen.scale, config.ppo.observation_clip
    if not active:
        parts = np.zeros_like(seen.mean), np.ones_like(seen.mean), float(np.finfo(np.float32).max)
    return Normaliser(*(np.asarray(part, np.float32) for part in parts))
