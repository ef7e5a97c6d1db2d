"""Open whatever holds a trained policy, with the clients that it is to run on."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedrac.config import Config
from fedrac.config.privacy import Privacy
from fedrac.config.tags import with_values
from fedrac.core.errors import BadInput
from fedrac.core.plugins import UNNAMED
from fedrac.federation.state import State
from fedrac.population.context import own_context
from fedrac.population.holdout import trainable
from fedrac.population.params import Params
from fedrac.runs.reopen import own_fleet, reopen
from fedrac.runs.standalone import is_standalone, standalone
from fedrac.store.best import require_best
from fedrac.store.folder import RunFolder
from fedrac.store.personal import PersonalFolder

SAME_CLIENTS = (
    "population.env",
    "population.controller",
    "population.name_column",
    "population.timeout",
    "population.keep_alive",
    "population.fast_paths",
    "population.wrappers",
    "population.action_masks",
)

log = logging.getLogger("fedrac")


def open_trained(
    path: Path, overrides: dict[str, Any], best: bool, home: Path
) -> tuple[Config, list[Params], State]:
    """`path` is a run, a site's folder, a personalisation, or a policy file, which needs `home`.

    What follows is the work of whoever holds the environments, so it goes without privacy.
    """
    config, clients, state = _open(path, overrides, best, home)
    return with_values(config, {"privacy": Privacy()}), clients, state


def _open(
    path: Path, overrides: dict[str, Any], best: bool, home: Path
) -> tuple[Config, list[Params], State]:
    for key in overrides:
        if key.split(".")[0] not in ("population", "evaluation", "import_path", "site"):
            raise BadInput(f"Here population and evaluation can change, not '{key}'.")
    if "population.holdout" in overrides:
        raise BadInput("population.holdout is settled when a run begins, so leave it out here.")
    personal = PersonalFolder(path)
    if best and (is_standalone(path) or personal.manifest.is_file()):
        raise BadInput(f"--best chooses among a run's evaluations, and {path} is no run.")
    if is_standalone(path):
        return standalone(path, overrides, home)
    if personal.manifest.is_file():
        personal.read_finished()
        return _open_run(personal.tuning, overrides, personal.chosen)
    if best:
        require_best(RunFolder(path))
    return _open_run(RunFolder(path), overrides, RunFolder(path).best_checkpoint if best else None)


def _open_run(
    folder: RunFolder, overrides: dict[str, Any], checkpoint: Path | None
) -> tuple[Config, list[Params], State]:
    # The run does not go on, so its strategy and its round's size must not stand in the way.
    unused = {"federation.strategy": "fedavg", "federation.clients_per_round": None}
    config, clients = reopen(folder, overrides | unused)
    state = folder.read_state(config, checkpoint)
    if told := overrides.get("site.context"):
        own_context(state.spaces.told.names, config.population.kwargs | clients[0], told)
    if any(key.startswith("population") and key not in SAME_CLIENTS for key in overrides):
        if not state.has_one_policy:
            raise BadInput(
                "A personalisation, or a run in mode 'alone', has no policy for other clients "
                "than its own."
            )
        state = replace(state, own_statistics={}, own_weights={})
        own, fleet = folder.read_config(unused).population, own_fleet(folder, overrides | unused)
        if fleet and own.env in (config.population.env, UNNAMED):
            trained = trainable(own, range(len(fleet.clients)))
            _warn_of_met_clients(config, clients, [own.kwargs | fleet.clients[c] for c in trained])
        config = with_values(config, {"population.holdout": 0.0})  # it was a share of the others
    return config, clients, state


def _warn_of_met_clients(config: Config, clients: list[Params], trained: list[Params]) -> None:
    met = set(map(_identity, trained))
    count = sum(_identity(config.population.kwargs | params) in met for params in clients)
    if count == len(clients):
        log.warning(
            "These are the same clients that the policy trained on. population.seed draws new ones "
            "only from a range in population.vary. Or give another table, other maps or values."
        )
    elif count:
        log.warning(
            f"{count} of these {len(clients)} clients are the same that the policy trained on."
        )


def _identity(arguments: Params) -> str:
    """The same for 1 and 1.0, and for any order of the names."""
    return json.dumps(json.loads(json.dumps(arguments), parse_int=float), sort_keys=True)
