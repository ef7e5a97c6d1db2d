"""Score a run's policy, on its own clients or on others."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fedrac.backends.local import pool_for, processes
from fedrac.backends.pool import Crash
from fedrac.checks.coordinator import episodes_repeat
from fedrac.config import Config
from fedrac.config.base import with_values
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.plugins import users_traceback
from fedrac.evaluation.references import References
from fedrac.evaluation.summary import summarise, tried_clients
from fedrac.federation.state import State
from fedrac.population.clients import Params, trainable
from fedrac.runs.loop import coordinator_for
from fedrac.runs.trained import client_number, open_trained
from fedrac.store.folder import policy_in

VIDEO_SUFFIXES = (".mp4", ".gif")


def evaluate(
    folder: str | os.PathLike[str],
    *,
    episodes: int | None = None,
    sample: bool = False,
    best: bool = False,
    last: bool = False,
    settings: Mapping[str, Any] | None = None,
    env: Any = None,
    workers: int | None = None,
    video: str | os.PathLike[str] | None = None,
    video_client: str | int = 0,
) -> dict[str, Any]:
    """Score a trained policy, and its references on the same episodes.

    Args:
        folder: A run's, a site's or a personalisation's folder, or a policy file.
        episodes: How many each client plays.
        sample: Whether to sample actions, in place of the mean or the likeliest.
        best: Insist on the best policy, which a run that has ended gives anyway.
        last: Score the last policy in place of the best.
        settings: Changes the population or the evaluation, by dotted names. {"population.seed": 1}
            draws new clients from the ranges in `population.vary`.
        env: The environment, which a policy file needs, as does a run on one that no file names.
        workers: How many processes run the clients.
        video: An .mp4 or .gif file, in which to record one episode.
        video_client: The name or the number of the client that the video shows.

    Returns:
        What `fedrac evaluate --json` prints: the mean and the worst return, each client's, and the
            comparisons.
    """
    named = {
        "evaluation.episodes": episodes,
        "evaluation.sample": sample or None,
        "population.env": env,
    }
    overrides = {**(settings or {}), **{k: v for k, v in named.items() if v is not None}}
    if "seed" in overrides:  # the run's own seed is a part of some networks
        overrides["evaluation.seed"] = overrides.pop("seed")
    with TemporaryDirectory(ignore_cleanup_errors=True) as home:
        config, clients, state = open_trained(Path(folder), overrides, best, Path(home), last)
        if video is not None:
            _record(
                config, clients, state, client_number(config, clients, video_client), Path(video)
            )
        with processes(config, clients, workers) as backend:
            # A replayed run's source may be gone by now.
            unscheduled = with_values(config, {"federation.schedule_from": None})
            coordinator = coordinator_for(unscheduled, clients, backend)
            repeats = episodes_repeat(coordinator.send, state)
            reports, failures = coordinator.evaluate(state, interleaved=not repeats)
            if not trainable(config.population, [report.client for report in reports]):
                raise RunFailed(f"No client could be evaluated: {failures[0].cause}")
            references = References(coordinator.send)
            references.complete(state, reports, tried_clients(reports, failures))
    return summarise(config, clients, reports, failures, references.plays, repeats is not False)


def _record(config: Config, clients: list[Params], state: State, client: int, path: Path) -> None:
    if path.suffix.lower() not in VIDEO_SUFFIXES or not path.parent.is_dir():
        raise BadInput(f"{path} should be an .mp4 or .gif file, in a folder that exists.")
    policy = policy_in(config, state, client)

    def recorder() -> Callable[[object], Exception | None]:
        from fedrac.evaluation.video import record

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
