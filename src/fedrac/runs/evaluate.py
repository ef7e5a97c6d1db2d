"""Score a run's policy, on its own clients or on others."""

import json
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedrac.backends.local import pool_for, processes
from fedrac.backends.pool import Crash
from fedrac.config import Config
from fedrac.config.tags import with_values
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.plugins import UNNAMED, users_traceback
from fedrac.federation.server.coordinator import Coordinator
from fedrac.federation.server.references import References
from fedrac.federation.state import State
from fedrac.population.holdout import trainable
from fedrac.population.params import Params
from fedrac.runs.reopen import own_fleet, reopen
from fedrac.runs.summary import summarise
from fedrac.store.best import read_best_state
from fedrac.store.folder import RunFolder, policy_in

VIDEO_SUFFIXES = (".mp4", ".gif")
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


def evaluate(
    folder: str | os.PathLike[str],
    *,
    episodes: int | None = None,
    sample: bool = False,
    best: bool = False,
    settings: Mapping[str, Any] | None = None,
    env: Any = None,
    workers: int | None = None,
    video: str | os.PathLike[str] | None = None,
    video_client: int = 0,
) -> dict[str, Any]:
    """The mean and the worst return, and each client's, as `fedrac evaluate --json` prints them.

    The references play the same episodes. `best` scores the best policy in place of the last.

    `settings` changes the population or the evaluation, by dotted names. {"population.seed": 1}
    draws new clients from the ranges in `population.vary`. A warning counts those that are not new.
    """
    named = {
        "evaluation.episodes": episodes,
        "evaluation.sample": sample or None,
        "population.env": env,
    }
    overrides = {**(settings or {}), **{k: v for k, v in named.items() if v is not None}}
    config, clients, state = _load(RunFolder(Path(folder)), overrides, best)
    if video is not None:
        _record(config, clients, state, video_client, Path(video))
    with processes(config, clients, workers) as backend:
        coordinator = Coordinator(config, clients, backend)
        reports, failures = coordinator.evaluate(state)
        if not trainable(config.population, (scored := [report.client for report in reports])):
            raise RunFailed(f"No client could be evaluated: {failures[0].cause}")
        references = References(coordinator.send)
        references.complete(state, scored)
    return summarise(config, clients, reports, failures, references.returns)


def _load(
    folder: RunFolder, overrides: dict[str, Any], best: bool
) -> tuple[Config, list[Params], State]:
    if "seed" in overrides:  # the run's own seed is a part of some networks
        overrides["evaluation.seed"] = overrides.pop("seed")
    for key in overrides:
        if key.split(".")[0] not in ("population", "evaluation", "import_path"):
            raise BadInput(f"An evaluation can change population and evaluation, not '{key}'.")
    if "population.holdout" in overrides:
        raise BadInput("population.holdout is settled when a run begins, so leave it out here.")
    # Nothing is trained here, so the strategy and the round's size must not stand in the way.
    unused = {"federation.strategy": "fedavg", "federation.clients_per_round": None}
    config, clients = reopen(folder, overrides | unused)
    state = read_best_state(folder, config) if best else folder.read_state(config)
    if any(key.startswith("population") and key not in SAME_CLIENTS for key in overrides):
        if not state.has_one_policy:
            raise BadInput("A run in mode 'alone' has no policy for other clients than its own.")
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


def _record(config: Config, clients: list[Params], state: State, client: int, path: Path) -> None:
    if path.suffix.lower() not in VIDEO_SUFFIXES or not path.parent.is_dir():
        raise BadInput(f"{path} should be an .mp4 or .gif file, in a folder that exists.")
    if not 0 <= client < len(clients):
        raise BadInput(f"There is no client {client}. They are numbered 0 to {len(clients) - 1}.")
    policy = policy_in(config, state, client)

    def recorder() -> Callable[[object], Exception | None]:
        from fedrac.rollouts.video import record

        def attempt(_: object) -> Exception | None:
            try:
                record(config, client, clients[client], policy, path)
            except BadInput as error:
                return error
            except Exception as error:
                return RunFailed(f"Recording failed.\n{users_traceback(error)}")
            return None

        return attempt

    # In its own process, as MuJoCo picks a renderer at import.
    with pool_for(config, 1, recorder) as pool:
        [(_, _, problem)] = pool.run([path])
    if isinstance(problem, Crash):
        raise RunFailed(f"Recording failed: {problem.cause}\n{problem.traceback}")
    if problem:
        raise problem
