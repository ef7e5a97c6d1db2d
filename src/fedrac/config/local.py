"""The settings that a strategy may give one client in place of the run's."""

from collections.abc import Mapping

from fedrac.config.sac import SAC
from fedrac.config.schema import Config
from fedrac.core.errors import BadInput, nearest

LOCAL_SETTINGS = (
    *("steps", "epochs", "critic_epochs", "batch_size"),
    *("learning_rate", "critic_learning_rate"),
)


def with_local_settings(config: Config, settings: Mapping[str, float]) -> Config:
    """Return the run's settings as they are for a client whose task gives it its own."""
    if not settings:
        return config
    if unknown := [name for name in settings if name not in LOCAL_SETTINGS]:
        hint = nearest(unknown[0], LOCAL_SETTINGS)
        raise BadInput(f"'{unknown[0]}' cannot differ between clients. {hint}")
    if config.uses_sac:
        return config.model_copy(update={"sac": _own_sac(config, settings)})
    ppo = dict(config.ppo) | {"critic_learning_rate": config.ppo.rate("critic", 1)} | dict(settings)
    return config.model_copy(update={"ppo": Config(ppo=ppo).ppo})


def _own_sac(config: Config, settings: Mapping[str, float]) -> SAC:
    return Config(federation={"learner": "sac"}, sac=dict(config.sac) | dict(settings)).sac
