"""Fill in the settings that follow from others, and draw the clients."""

from typing import Any

from fedrac.backends.text_arguments import with_text_arguments
from fedrac.config import Config
from fedrac.config.derived import MOST_PER_ROUND, underived
from fedrac.config.start import over_usual_defaults, with_start_defaults
from fedrac.config.tags import values_of, with_values
from fedrac.core.errors import BadInput
from fedrac.population.draw import draw_clients
from fedrac.population.holdout import count_trained
from fedrac.population.names import check_names
from fedrac.population.params import Params
from fedrac.store.best import starting_checkpoint
from fedrac.store.checkpoint import load_checkpoint

DEFAULT_CLIENTS_PER_ROUND = 6


def resolve(config: Config, clients: list[Params] | None = None) -> tuple[Config, list[Params]]:
    """What was derived before is derived again. `clients` are those of a run that has begun."""
    is_copied = bool(config.derived) and not clients  # a new run, from another's config.toml
    config = with_text_arguments(underived(config), is_machine=bool(config.site.folder))
    if config.federation.start == "controller" or (not clients and _continues_imitation(config)):
        config = with_start_defaults(over_usual_defaults(config) if is_copied else config)
    clients = clients or draw_clients(config)
    check_names(config.population, clients)
    if config.population.holdout and len(clients) < 2:
        raise BadInput("population.holdout needs two clients or more: one has to be trained on.")
    trained = count_trained(
        with_values(config.population, {"clients": len(clients), "revoked": []})
    )
    rules: dict[str, Any] = {
        "population.clients": len(clients),
        "ppo.critic_learning_rate": config.ppo.rate("critic", 1),
        "ppo.standardise_advantages": config.ppo.standardises,
    }
    if config.analysis.learner == "analysed" and config.analysis.schedule == "paper":
        rules["analysis.horizon"] = config.federation.rounds
    given = values_of(config, rules)
    derived = {key: value for key, value in rules.items() if key not in given}
    record = {}
    if most := _most_per_round(config, trained):
        derived["federation.clients_per_round"] = min(most, trained)
        record[MOST_PER_ROUND] = most
    return with_values(config, derived | {"derived": derived | record}), clients


def _continues_imitation(config: Config) -> bool:
    """Whether `start_from` names a run that began at a controller."""
    if not config.start_from:
        return False
    checkpoint = starting_checkpoint(config.start_from)
    return checkpoint.is_file() and load_checkpoint(checkpoint).imitation is not None


def _most_per_round(config: Config, clients: int) -> int | None:
    """A default, fedrac's or a preset's, shrinks to fit the population. The user's own does not."""
    asked = config.federation.clients_per_round
    if asked is None:
        return config.derived.get(MOST_PER_ROUND, DEFAULT_CLIENTS_PER_ROUND)
    presets = Config(preset=config.preset).federation.clients_per_round
    if config.preset and asked == (presets or DEFAULT_CLIENTS_PER_ROUND):
        return asked
    if asked > clients:
        raise BadInput(
            f"federation.clients_per_round is {asked}, but there are only {clients} clients"
            f"{' that are not held out' * bool(config.population.holdout)}."
        )
    return None
