"""The networks that the settings ask for, and the policy that their weights make."""

from collections.abc import Callable

import numpy as np

from fedrac.config import Config
from fedrac.core.moments import Statistics
from fedrac.core.spaces import Spaces
from fedrac.learners.analysed.model import AnalysedModel
from fedrac.learners.ppo.model import PPOModel
from fedrac.learners.protocol import Model
from fedrac.models.networks import Normaliser
from fedrac.models.policy import Policy

MODELS: dict[str, Callable[[Config, Spaces], Model]] = {"ppo": PPOModel, "analysed": AnalysedModel}


def model_for(config: Config, spaces: Spaces) -> Model:
    """Return the networks' shapes for these settings and spaces."""
    return MODELS[config.analysis.learner](config, spaces)


def policy_of(
    config: Config, spaces: Spaces, actor: np.ndarray, statistics: Statistics, rounds_done: int
) -> Policy:
    """Return the policy that a flat `actor` and its `statistics` make after `rounds_done`."""
    model = model_for(config, spaces)
    network = model.acting_network(actor, rounds_done)
    normalise = _normaliser(config, statistics, model.normalises)
    return Policy(spaces, normalise, network, wrappers=config.population.wrappers)


def _normaliser(config: Config, statistics: Statistics, active: bool) -> Normaliser:
    seen = statistics.observations
    parts = seen.mean, seen.scale, config.ppo.observation_clip
    if not active:
        parts = np.zeros_like(seen.mean), np.ones_like(seen.mean), float(np.finfo(np.float32).max)
    return Normaliser.of(*parts)
