"""Fill in the settings that follow from others, and draw the clients."""

from fedrac.config import Config
from fedrac.config.tags import with_values
from fedrac.core.errors import BadInput
from fedrac.population.draw import draw_clients
from fedrac.population.params import Params

DEFAULT_CLIENTS_PER_ROUND = 6


def resolve(config: Config) -> tuple[Config, list[Params]]:
    clients = draw_clients(config)
    filled = {
        "population.clients": len(clients),
        "federation.clients_per_round": _clients_per_round(config, len(clients)),
        "ppo.critic_learning_rate": config.ppo.rate("critic", 1),
        "ppo.standardise_advantages": config.ppo.standardises,
    }
    if config.analysis.learner == "analysed" and config.analysis.schedule == "paper":
        filled["analysis.horizon"] = config.analysis.horizon or config.federation.rounds
    return with_values(config, filled), clients


def _clients_per_round(config: Config, clients: int) -> int:
    """A default, fedrac's or a preset's, shrinks to fit the population. The user's own does not."""
    asked = config.federation.clients_per_round
    if asked is None or asked == Config(preset=config.preset).federation.clients_per_round:
        return min(asked or DEFAULT_CLIENTS_PER_ROUND, clients)
    if asked > clients:
        raise BadInput(
            f"federation.clients_per_round is {asked}, but there are only {clients} clients."
        )
    return asked
