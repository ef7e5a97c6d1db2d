"""Choose the mode that gives a run its privacy."""

from fedrac.config import Config
from fedrac.core.errors import BadInput, import_extra
from fedrac.federation.privacy.ledger import PrivacyState
from fedrac.federation.server.availability import Availability
from fedrac.federation.server.differential import Private
from fedrac.federation.server.modes import Mode, mode_of
from fedrac.federation.server.user_strategy import overrides

ONE_BY_ONE = ("select_participants", "starting_weights", "personal_parts", "aggregate")


def protected_mode(
    config: Config, ledger: PrivacyState | None, availability: Availability | None = None
) -> Mode:
    """Without a `ledger`, nothing is stored for a resume."""
    if not config.privacy.name:
        return mode_of(config)
    for method in (method for method in ONE_BY_ONE if overrides(config, method)):
        raise BadInput(
            f"{config.privacy.name} does not work with a strategy that has its own {method}(), "
            "as that deals with the clients one by one."
        )
    if config.privacy.epsilon:
        return Private(config, ledger or PrivacyState.fresh(config))
    secure = import_extra("fedrac.federation.server.secure", "privacy")
    mode: Mode = secure.SecureAggregation(
        config, ledger or PrivacyState(), availability or Availability()
    )
    return mode
