"""Choose the aggregation that gives a run its privacy."""

from fedrac.config import Config
from fedrac.core.errors import BadInput, import_extra
from fedrac.core.plugins import name_of
from fedrac.federation.server.aggregation import Aggregation
from fedrac.federation.server.availability import Availability
from fedrac.federation.server.strategy_checks import overrides
from fedrac.privacy.differential import PrivateAggregation
from fedrac.privacy.state import PrivacyState

ONE_BY_ONE = (
    *("select_participants", "starting_weights", "deployed_weights"),
    *("personal_parts", "private_parts", "aggregate"),
)


def aggregation_for(
    config: Config, privacy_state: PrivacyState | None, availability: Availability
) -> Aggregation:
    """Return the aggregation that gives a run the privacy that its settings ask for.

    Args:
        config: The run's settings.
        privacy_state: Keeps the run's secret and its sums. Without it, nothing is stored.
        availability: Says which sites are present, so that masks wait for a whole group.
    """
    if not config.privacy.name:
        return Aggregation()
    if own := [method for method in ONE_BY_ONE if overrides(config, method)]:
        raise BadInput(
            f"{config.privacy.name} does not work with the strategy "
            f"{name_of(config.federation.strategy)}, which has its own {own[0]}(), "
            "as that deals with the clients one by one."
        )
    if config.privacy.epsilon:
        return PrivateAggregation(config, privacy_state or PrivacyState.fresh(config))
    secure = import_extra("fedrac.privacy.secure", "privacy")
    masked: Aggregation = secure.SecureAggregation(
        config, privacy_state or PrivacyState(), availability
    )
    return masked
