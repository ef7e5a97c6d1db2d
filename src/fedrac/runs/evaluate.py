"""Score a run's policy, on its own clients or on others."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedrac.backends.local import processes
from fedrac.backends.pool import Crash, Pool
from fedrac.backends.registrations import with_users_ids
from fedrac.config import Config
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.plugins import users_traceback
from fedrac.federation.messages import Failure, Report
from fedrac.federation.server import records
from fedrac.federation.server.coordinator import Coordinator
from fedrac.federation.state import State
from fedrac.population.params import Params
from fedrac.runs.resolve import resolve
from fedrac.store.folder import RunFolder, policy_in

VIDEO_SUFFIXES = (".mp4", ".gif")
SAME_CLIENTS = ("population.env", "population.timeout", "population.keep_alive")


def evaluate(
    folder: str | os.PathLike[str],
    *,
    episodes: int | None = None,
    sample: bool = False,
    settings: Mapping[str, Any] | None = None,
    env: Any = None,
    workers: int | None = None,
    video: str | os.PathLike[str] | None = None,
    video_client: int = 0,
) -> dict[str, Any]:
    """The mean and the worst return, and each client's, as `fedrac evaluate --json` prints them.

    `settings` such as {"population.seed": 1} give clients that the policy never met.
    """
    named = {
        "evaluation.episodes": episodes,
        "evaluation.sample": sample or None,
        "population.env": env,
    }
    overrides = {**(settings or {}), **{k: v for k, v in named.items() if v is not None}}
    config, clients, state = _load(RunFolder(Path(folder)), overrides)
    if video is not None:
        _record(config, clients, state, video_client, Path(video))
    with processes(config, clients, workers) as backend:
        reports, failures = Coordinator(config, clients, backend).evaluate(state)
    if not reports:
        raise RunFailed(f"No client could be evaluated: {failures[0].cause}")
    return summarise(clients, reports, failures)


def summarise(
    clients: Sequence[Params], reports: Sequence[Report], failures: Sequence[Failure]
) -> dict[str, Any]:
    record = records.evaluation_record(reports)
    scores = [
        records.tallies([r])
        | {"id": r.client, "params": clients[r.client], "return": r.metrics["return"]}
        for r in reports
    ]
    return {
        **records.tallies(reports),
        "mean_return": record["eval_return"],
        "worst_return": record["eval_worst"],
        "clients": scores,
        **({"left_out": records.left_out(failures)} if failures else {}),
    }


def _load(folder: RunFolder, overrides: dict[str, Any]) -> tuple[Config, list[Params], State]:
    if "seed" in overrides:  # the run's own seed is a part of some networks
        overrides["evaluation.seed"] = overrides.pop("seed")
    for key in overrides:
        if key.split(".")[0] not in ("population", "evaluation", "import_path"):
            raise BadInput(f"An evaluation can change population and evaluation, not '{key}'.")
    # Nothing is trained here, so the strategy and the round's size must not stand in the way.
    unused = {"federation.strategy": "fedavg", "federation.clients_per_round": None}
    config = folder.read_config(overrides | unused)
    if config.population.maps and "population.clients" not in overrides:
        config = folder.read_config(overrides | unused | {"population.clients": None})
    config, clients = resolve(config)
    state = folder.read_state(config)
    if any(key.startswith("population") and key not in SAME_CLIENTS for key in overrides):
        if state.own_weights:
            raise BadInput("A run in mode 'alone' has no policy for other clients than its own.")
        state = replace(state, own_statistics={})
    return config, clients, state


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
    with Pool(1, with_users_ids(recorder, [config])) as pool:
        [(_, _, problem)] = pool.run([path])
    if isinstance(problem, Crash):
        raise RunFailed(f"Recording failed: {problem.cause}\n{problem.traceback}")
    if problem:
        raise problem
