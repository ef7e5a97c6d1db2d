"""The settings of different tables that do not work together, each refused by name."""

from collections.abc import Iterator
from typing import Any

from fedrac.config.base import fields_of, off_default, values_of
from fedrac.config.federation import STRATEGY_LOSSES
from fedrac.config.ppo import PPO
from fedrac.config.privacy import conflicts as privacy_conflicts
from fedrac.config.sac import GENERAL_SETTINGS, SAC

PPO_ONLY = (
    *("population.context", "network.module", "network.memory", "ppo.activation", "ppo.twins"),
    *("ppo.loss", "ppo.critic_l2", "federation.learner", "federation.start"),
    *("federation.coordinated", "federation.local_rollouts", "safety.limits"),
)
BUILT_IN_NETWORKS_ONLY = (
    "population.context",
    "ppo.twins",
    "federation.start",
    "diagnostics.every",
)
BUILT_IN_LEARNERS_ONLY = (
    *("population.context", "ppo.loss", "federation.start"),
    *("diagnostics.every", "privacy.epsilon", "network.memory", "safety.limits"),
)
TIMED = ("federation.staleness", "population.speeds")
NOT_WITH_SAC = (
    *("network.memory", "network.module", "population.envs_per_client", "privacy.epsilon"),
    *("federation.order", "diagnostics.every"),
)


def conflicts_in(config: Any) -> Iterator[str]:
    """Yield a sentence for each conflict among the settings of a Config."""
    yield from _of_safety(config)
    if config.privacy.name:
        for conflict in privacy_conflicts(config):
            yield f"{config.privacy.name} does not work with {conflict}."
    yield from _of_the_federation(config)
    yield from _of_slow_clients(config)
    yield from _of_the_networks(config)
    yield from _of_the_logs(config)
    if config.has_own_learner and (used := off_default(config, BUILT_IN_LEARNERS_ONLY)):
        yield f"{min(used)} does not work with a federation.learner of your own."
    if config.analysis.learner == "analysed":
        yield from _of_the_analysed_learner(config)
    if config.uses_sac:
        yield from _of_sac(config)
    elif used := off_default(config.sac, fields_of(SAC)):
        yield f"sac.{min(used)} has no effect without federation.learner = 'sac'."


def _of_safety(config: Any) -> Iterator[str]:
    safety = config.safety
    federation = config.federation
    if safety.max_correction:
        obstacles = {
            "federation.start = 'random'": config.starts_from == "random",
            "privacy.epsilon": config.privacy.epsilon,
            "network.module": config.network.module,
            "a learner other than PPO and SAC": not (config.uses_ppo or config.uses_sac),
        }
        for obstacle in filter(obstacles.get, obstacles):
            yield f"safety.max_correction begins as the controller, so not with {obstacle}."
    if safety.limits:
        obstacles = {
            "federation.order = 'two-stage'": federation.order == "two-stage",
            "federation.mode = 'pooled'": federation.mode == "pooled",
            "privacy.epsilon": config.privacy.epsilon,
        }
        for obstacle in filter(obstacles.get, obstacles):
            yield f"safety.limits does not work with {obstacle}."
    if safety.follows_controller and "controller" not in config.evaluation.references:
        yield 'A limit of "controller" needs "controller" in evaluation.references.'
    if safety.start_noise and config.starts_from == "random" and config.population.env:
        yield "safety.start_noise has no effect without a start from the controller or logs."


def _of_the_federation(config: Any) -> Iterator[str]:
    federation = config.federation
    if federation.mode == "pooled" and config.population.keep_alive:
        yield "federation.mode 'pooled' does not work with population.keep_alive."
    if config.exchanges > (fewest := config.ppo.most_exchanges):
        yield (
            f"federation.exchanges is {federation.exchanges}, but a round has only "
            f"{fewest} gradient steps to share among them: epochs × steps / batch_size."
        )
    if federation.mode == "alone" and config.population.holdout:
        yield "federation.mode 'alone' has no policy for population.holdout."
    if federation.strategy in STRATEGY_LOSSES and (config.ppo.loss or not config.uses_ppo):
        yield (
            f"federation.strategy '{federation.strategy}' brings a loss for PPO, so it takes no "
            "ppo.loss and no other learner."
        )


def _of_slow_clients(config: Any) -> Iterator[str]:
    federation = config.federation
    if federation.staleness:
        obstacles = {
            "federation.strategy 'scaffold'": federation.strategy == "scaffold",
            "diagnostics.every": config.diagnostics.every,
            "the analysed learner": config.analysis.learner == "analysed",
        }
        for obstacle in filter(obstacles.get, obstacles):
            yield f"federation.staleness does not work with {obstacle}, which needs fresh changes."
    elif federation.schedule_from:
        yield "federation.schedule_from needs the federation.staleness of the run that it replays."
    if federation.order == "two-stage" and (used := off_default(config, TIMED)):
        yield f"{min(used)} does not work with federation.order = 'two-stage'."
    clients = config.population.clients
    if clients and len(config.population.speeds) > clients:
        yield f"population.speeds has {len(config.population.speeds)} speeds for {clients} clients."


def _of_the_networks(config: Any) -> Iterator[str]:
    if config.network.module and (used := off_default(config, BUILT_IN_NETWORKS_ONLY)):
        yield f"{min(used)} needs a built-in network, not a network.module."
    if config.network.memory and config.diagnostics.every:
        yield "diagnostics.every compares single states, so not with network.memory."


def _of_the_logs(config: Any) -> Iterator[str]:
    if not config.federation.rounds and config.starts_from != "logs":
        yield "federation.rounds is 0, but it should be 1 or more, unless the run starts from logs."
    has_logs = config.logs.path or config.logs.action
    if has_logs and config.federation.start != "logs" and not config.uses_sac:
        yield "logs have no effect without federation.start = 'logs', or the learner 'sac'."


def _of_the_analysed_learner(config: Any) -> Iterator[str]:
    if config.start_from:
        yield "The analysed learner's schedule begins at a uniform policy: no start_from."
    used = list(off_default(config, PPO_ONLY))
    if config.exchanges > 1:
        used.append("federation.exchanges")
    if used:
        yield f"{min(used)} is for PPO, and the analysed learner does not take it."
    if config.analysis.critic == "exact" and config.federation.mode == "pooled":
        yield "federation.mode 'pooled' learns from samples: analysis.critic cannot be exact."


def _of_sac(config: Any) -> Iterator[str]:
    used = list(off_default(config, NOT_WITH_SAC))
    if config.exchanges > 1:
        used.append("federation.exchanges")
    if config.federation.strategy == "scaffold":
        used.append("federation.strategy 'scaffold'")
    if config.federation.mode == "pooled" and config.logs.path:
        used.append("logs.path in mode 'pooled'")
    if used:
        yield f"{min(used)} does not work with federation.learner = 'sac'."
    usual = PPO(adaptive=False)
    # A stored run spells these two out, as they follow from the rest.
    derived = {"critic_learning_rate": usual.learning_rate, "standardise_advantages": False}
    for name, value in values_of(config.ppo, fields_of(PPO)).items():
        if name not in GENERAL_SETTINGS and value not in (getattr(usual, name), derived.get(name)):
            hint = f"Set sac.{name}." if name in SAC.model_fields else "Leave it out."
            yield f"ppo.{name} has no effect on federation.learner = 'sac'. {hint}"
