"""Choose the mode that gives a run its privacy."""

from fedrac.config import Config
from fedrac.core.errors import BadInput, import_extra
from fedrac.federation.server.availability import Availability
from fedrac.federation.server.modes import Mode, mode_of
from fedrac.federation.server.user_strategy import overrides
from fedrac.privacy.differential import Private
from fedrac.privacy.state import PrivacyState

ONE_BY_ONE = ("select_participants", "starting_weights", "personal_parts", "aggregate")


def protected_mode(config: Config, ledger: PrivacyState | None, availability: Availability) -> Mode:
    """Return the mode of a run, with the privacy that its settings ask for.

    Args:
        config: The run's settings.
        ledger: Keeps the run's secret and its sums. Without it, nothing is stored for a resume.
        availability: Says which sites are present, so that masks wait for a whole group.
    """
    if not config.privacy.name:
        return mode_of(config)
    if own := [method for method in ONE_BY_ONE if overrides(config, method)]:
        raise BadInput(
            f"{config.privacy.name} does not work with a strategy that has its own {own[0]}(), "
            "as that deals with the clients one by one."
        )
    if config.privacy.epsilon:
        return Private(config, ledger or PrivacyState.fresh(config))
    secure = import_extra("fedrac.privacy.secure", "privacy")
    mode: Mode = secure.SecureAggregation(config, ledger or PrivacyState(), availability)
    return mode
