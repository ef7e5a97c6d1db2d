"""The defaults of a run that starts from a controller, and so explores only a little."""

from typing import Any

from fedrac.config.schema import Config
from fedrac.config.tags import values_of, with_values

EXCHANGES = 8


def with_start_defaults(config: Config) -> Config:
    """Put them in place of the usual defaults, and never of a preset's or the user's settings."""
    defaults = _start_defaults(config)
    return with_values(config, {k: x for k, x in defaults.items() if not _is_given(config, k)})


def over_usual_defaults(config: Config) -> Config:
    """Put them in place of usual defaults that an earlier run's config.toml has spelled out."""
    defaults = _start_defaults(config)
    usual = values_of(Config(), [key for key in defaults if key.startswith("ppo.")])
    if values_of(config, usual) != usual:
        return config
    if config.federation.exchanges != 1:
        defaults.pop("federation.exchanges", None)
    return with_values(config, defaults)


def _start_defaults(config: Config) -> dict[str, Any]:
    ppo = config.ppo
    defaults: dict[str, Any] = {
        "ppo.twins": ppo.steps > 1 and not config.population.keep_alive,
        "ppo.gae_lambda": 0.8,
        "ppo.kl_target": 0.06,
        "ppo.min_beta": min(0.25, ppo.max_beta),  # or with nothing to learn, noise fills the KL
        "ppo.initial_beta": 2.0,  # while the critic settles
        "ppo.standardise_advantages": True,
        "ppo.observation_clip": 10.0,
    }
    if config.federation.mode == "federated" and not config.privacy.name:
        steps = (ppo.gradient_steps(ppo.steps, network) for network in ("actor", "critic"))
        defaults["federation.exchanges"] = min(EXCHANGES, *steps)
    return defaults


def _is_given(config: Config, key: str) -> bool:
    section, name = getattr(config, key.partition(".")[0]), key.partition(".")[2]
    return name in section.model_fields_set and getattr(section, name) is not None
