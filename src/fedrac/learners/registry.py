"""The learner that the settings ask for, and the policy that its weights make."""

from dataclasses import replace

import numpy as np

from fedrac.config import Config
from fedrac.core.moments import Statistics
from fedrac.core.plugins import load_subclass, name_of
from fedrac.core.spaces import Spaces
from fedrac.learners.analysed.learner import AnalysedLearner
from fedrac.learners.ppo.learner import PPOLearner
from fedrac.learners.protocol import Learner
from fedrac.learners.sac.learner import SACLearner
from fedrac.models.networks import Normaliser
from fedrac.models.policy import Policy


def learner_class(config: Config) -> type[Learner]:
    """Return the class of the run's learner: a built-in one, or what `federation.learner` names."""
    if config.has_own_learner:
        given = config.federation.learner
        return load_subclass("federation.learner", given, Learner, config.import_path)  # type: ignore[type-abstract]
    if config.uses_sac:
        return SACLearner
    return AnalysedLearner if config.analysis.learner == "analysed" else PPOLearner


def learner_for(config: Config, spaces: Spaces) -> Learner:
    """Return the run's learner, with networks that fit `spaces`."""
    return learner_class(config)(config, spaces)


def keeps_client_state(config: Config) -> bool:
    """Return whether a client may have a state: for its learner, own code, limits or residual."""
    has_own_code = config.loss or config.federation.transform
    is_needed = has_own_code or config.safety.limits or config.federation.compresses
    return bool(is_needed) or learner_class(config).keeps_client_state


def policy_of(
    config: Config, spaces: Spaces, actor: np.ndarray, statistics: Statistics, rounds_done: int
) -> Policy:
    """Return the policy that a flat `actor` and its `statistics` make after `rounds_done`."""
    learner = learner_for(config, spaces)
    network = learner.acting_network(actor, rounds_done)
    normalise = _normaliser(config, statistics, learner.normalises)
    return as_deployed(config, Policy(spaces, normalise, network))


def as_deployed(config: Config, policy: Policy) -> Policy:
    """Return `policy` with the wrappers, the bound and the guard that it runs under."""
    guard = name_of(config.safety.guard) if config.safety.guard else ""
    return replace(policy, wrappers=config.population.wrappers, bound=config.bound, guard=guard)


def _normaliser(config: Config, statistics: Statistics, active: bool) -> Normaliser:
    seen = statistics.observations
    parts = seen.mean, seen.scale, config.ppo.observation_clip
    if not active:
        parts = np.zeros_like(seen.mean), np.ones_like(seen.mean), float(np.finfo(np.float32).max)
    return Normaliser.of(*parts)
