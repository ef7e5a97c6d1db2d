"""Start a run on a Flower federation's nodes, or carry on the one in its folder."""

import logging
from functools import partial
from pathlib import Path

from fedrac.backends.flower.backend import Courier, at_nodes
from fedrac.config import Config
from fedrac.config.base import with_values
from fedrac.core.errors import BadInput
from fedrac.runs.serve import coordinate
from fedrac.runs.train import Run

log = logging.getLogger("fedrac")


def train_on_nodes(config: Config, path: Path, courier: Courier) -> Run:
    """Start or continue the run in `path`, on the Flower nodes that `courier` reaches."""
    if config.federation.exchanges is None:  # each would collect the rollout again
        config = with_values(config, {"federation.exchanges": 1})
    federation = config.federation
    if config.privacy.secure_aggregation:
        raise BadInput(
            "fedrac's secure aggregation is not implemented on Flower. Use fedrac serve."
        )
    if config.population.keep_alive:
        raise BadInput(
            "population.keep_alive needs an environment that stays open between rounds, and "
            "nothing stays alive on a Flower node. Use fedrac serve."
        )
    if federation.compresses:
        raise BadInput(
            "federation.compression sends only what a site does not hold yet, and nothing stays "
            "alive on a Flower node. Use fedrac serve."
        )
    if federation.staleness:
        raise BadInput("federation.staleness does not work on Flower. Use fedrac serve.")
    if config.imitates and config.safety.max_correction:
        raise BadInput(
            "safety.max_correction first tries its noise against episodes that each site holds, "
            "and nothing stays alive on a Flower node. Use fedrac serve."
        )
    if config.imitates:
        raise BadInput(
            f"federation.start = '{federation.start}' takes hundreds of exchanges, and a Flower "
            "node would begin anew in each. Start from a run's policy, with start_from."
        )
    if config.logs.path or config.logs.action:
        raise BadInput("A Flower node reads no logs. Use fedrac serve.")
    if config.exchanges > 1 or federation.order == "two-stage" or config.diagnostics.every:
        log.warning(
            "Nothing stays alive on a Flower node, so each further exchange, a second stage and "
            "the diagnostics collect the round's rollout again. That is slow, and gives the same "
            "steps only in a simulator."
        )
    return coordinate(config, path, partial(at_nodes, folder=path, courier=courier))
