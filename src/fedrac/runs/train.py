"""Start a run, or carry one on."""

import logging
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from fedrac.backends import OpenBackend
from fedrac.backends.local import processes
from fedrac.config import Config, Source, load_config
from fedrac.config.base import with_values
from fedrac.config.sources import is_environment, read_settings
from fedrac.core.errors import BadInput, RunFailed, import_extra
from fedrac.federation.server.records import Record
from fedrac.federation.state import State
from fedrac.models.architectures import own_network_class
from fedrac.models.networks import Network
from fedrac.models.policy import Policy
from fedrac.models.policy_file import load_policy
from fedrac.population.clients import Params
from fedrac.population.maps import check_maps
from fedrac.presets import preset_names
from fedrac.privacy.state import discard_privacy_state, open_privacy_state
from fedrac.runs.loop import Callback, coordinator_for, run_rounds
from fedrac.runs.resolve import reopen, resolve
from fedrac.sites.roster import is_served
from fedrac.store.best import kept_evaluation
from fedrac.store.client_states import with_client_states
from fedrac.store.evaluation import failures_in
from fedrac.store.folder import RunFolder, locked
from fedrac.store.metrics import read_metrics
from fedrac.store.migrations import with_its_references
from fedrac.store.ownership import (
    discard_unbegun,
    refuse_foreign_files,
    refuse_foreign_files_on_resume,
    remove_if_empty,
    unused_folder,
)
from fedrac.store.site import read_site_record
from fedrac.store.warnings import Warnings, collecting_warnings

log = logging.getLogger("fedrac")


@dataclass(frozen=True)
class Run:
    """A finished run. Its figures describe its `policy`, on the clients that train.

    Attributes:
        folder: Where its files are.
        mean_return: Over the clients that were scored, or None if there was no evaluation.
        worst_return: The lowest client's. It is −inf if the policy failed on any.
        failures: The cause of each such failure, by the client's name.
        cut: The share of the episodes that evaluation.max_steps cut short. Above 0, the returns
            are not those of whole episodes.
    """

    folder: Path
    mean_return: float | None = None
    worst_return: float | None = None
    failures: dict[str, str] = field(default_factory=dict)
    cut: float = 0.0
    _network: type[Network] | None = field(default=None, repr=False, compare=False)

    @property
    def metrics(self) -> list[Record]:
        """Return a dict for each round, as in metrics.jsonl."""
        return list(read_metrics(self.folder))

    @property
    def policy(self) -> Policy:
        """Return the best policy, or the last one if the run has no best."""
        return load_policy(self.folder, self._network)


def train(
    source: Source,
    out: str | os.PathLike[str] | None = None,
    *,
    order: str | None = None,
    strategy: str | type | None = None,
    rounds: int | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    last: bool = False,
    workers: int | None = None,
    scheduler: Any = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Run:
    """Train one policy.

    Args:
        source: A settings file, a preset's name, a Config, or just an environment: a Gymnasium
            id, "module:callable" or the callable itself.
        out: The run's folder. By default it is a new one under runs/.
        order: Overrides federation.order.
        strategy: Overrides federation.strategy, with a name or a subclass of FedAvg.
        rounds: Overrides federation.rounds.
        seed: Overrides the run's seed.
        settings: Overrides any setting by its dotted name, as in {"ppo.steps": 1024}.
        last: With `start_from`, begin at that run's last policy in place of its best.
        workers: How many processes run the clients. It never changes the result.
        scheduler: A Dask client or address, in place of `workers`.
        callback: Gets each round's metrics, once that round is saved in the folder. It may raise
            `Stop` to end the run there. After any other exception the run can be resumed.
        progress: Whether to show progress on standard error.
    """
    named = {
        "federation.order": order,
        "federation.strategy": strategy,
        "federation.rounds": rounds,
        "seed": seed,
    }
    config = load_config(source, {**(settings or {}), **_given(named)})
    if last:
        config = _starting_from_last(config)
    folder = unused_folder(_name_of(source, config)) if out is None else Path(out)
    return start(config, folder, choose_backend(workers, scheduler), callback, progress)


def resume(
    folder: str | os.PathLike[str],
    *,
    rounds: int | None = None,
    env: Any = None,
    strategy: type | None = None,
    loss: type | None = None,
    transform: type | None = None,
    codec: type | None = None,
    learner: type | None = None,
    module: type | None = None,
    controller: Any = None,
    guard: Any = None,
    reward: Any = None,
    allow: Sequence[str] = (),
    workers: int | None = None,
    scheduler: Any = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Run:
    """Carry a run on, to the same bits as if it had never stopped.

    Args:
        folder: The run's.
        rounds: The new total, if it is to change.
        env: The run's own again, if it was a lambda or a notebook's class, which no file can name.
        strategy: Likewise.
        loss: Likewise.
        transform: Likewise.
        codec: Likewise.
        learner: Likewise.
        module: Likewise, for `network.module`.
        controller: Likewise.
        guard: Likewise.
        reward: Likewise, for `logs.reward`.
        allow: Checks to overrule from here on, as in `population.allow`.
        workers: As for `train`, and so are `scheduler`, `callback` and `progress`.
    """
    code = {"population.env": env, "federation.strategy": strategy}
    code |= {"ppo.loss": loss, "federation.transform": transform, "federation.codec": codec}
    code |= {"population.controller": controller, "network.module": module}
    code |= {"federation.learner": learner, "logs.reward": reward, "safety.guard": guard}
    overrides = _given({"federation.rounds": rounds} | code)
    if allow:
        allowed = RunFolder(Path(folder)).read_config(overrides).population.allow
        overrides["population.allow"] = list(dict.fromkeys([*allowed, *allow]))
    backend = choose_backend(workers, scheduler)
    if is_served(path := Path(folder)):
        if workers or scheduler or env:
            raise BadInput(f"{path} runs on its own sites, so it takes no workers or scheduler.")
        at_sites = import_extra("fedrac.sites.backend", "sites").at_sites
        backend = partial(at_sites, folder=path)
    return carry_on(path, overrides, backend, callback, progress)


def choose_backend(workers: int | None, scheduler: Any) -> OpenBackend:
    """Return what opens local worker processes, or a Dask cluster if there is a scheduler."""
    if scheduler is None:
        return partial(processes, workers=workers)
    if workers is not None:
        raise BadInput("Give workers or a scheduler, not both. A cluster has its own workers.")
    from fedrac.backends.dask.cluster import on_cluster

    return partial(on_cluster, scheduler=scheduler)


def start(
    config: Config,
    path: Path,
    open_backend: OpenBackend,
    callback: Callback | None = None,
    progress: bool = False,
) -> Run:
    """Run a new run in the folder `path` to its end, on the backend that `open_backend` opens."""
    folder = RunFolder(path)
    existed = path.exists()
    with collecting_warnings() as warnings:
        config, clients = resolve(config)
        check_maps(config, clients)
        _refuse_a_used_folder(folder)
        with locked(path):
            _refuse_a_used_folder(folder)  # another process may have been quicker
            discard_privacy_state(path)
            folder.warnings.unlink(missing_ok=True)
            folder.start.unlink(missing_ok=True)
            job = _Job(config, clients, folder, open_backend, callback, progress, warnings)
            try:
                return job.run(None)
            except (BadInput, RunFailed) as error:
                # A run that never began must not stand in the way of the mended command.
                disk_failed = isinstance(error, RunFailed) and isinstance(error.__cause__, OSError)
                if not (folder.checkpoint.exists() or disk_failed):
                    discard_unbegun(folder, config)
                    discard_privacy_state(path)
                    if not existed:
                        remove_if_empty(path)
                raise


def carry_on(
    path: Path,
    overrides: Mapping[str, Any],
    open_backend: OpenBackend,
    callback: Callback | None = None,
    progress: bool = False,
) -> Run:
    """Continue the run in the folder `path` to its end, with `overrides` to its settings."""
    folder = RunFolder(path)
    if read_site_record(path):
        raise BadInput(f"{path} is a site's folder. To take part again, repeat: fedrac join")
    with collecting_warnings() as warnings:
        config, clients = reopen(folder, overrides)
        config = with_its_references(config, read_settings(folder.config))
        refuse_foreign_files_on_resume(folder)
        with locked(path):
            state = None
            if any(file.exists() for file in folder.networks):
                state = folder.read_state(config)
                _check_resumable(config, state, folder)
            job = _Job(config, clients, folder, open_backend, callback, progress, warnings)
            return job.run(state)


@dataclass(frozen=True)
class _Job:
    """A run in a folder that this process has locked."""

    config: Config
    clients: Sequence[Params]
    folder: RunFolder
    open_backend: OpenBackend
    callback: Callback | None
    progress: bool
    warnings: Warnings

    def run(self, state: State | None) -> Run:
        config = self.config
        clients = self.clients
        folder = self.folder
        with _resumable(folder):
            privacy_state = open_privacy_state(folder.path, config, has_begun=state is not None)
            folder.write_clients(config, clients)
            folder.write_config(config)
            with self.open_backend(config, clients) as backend:
                backend = with_client_states(config, backend, folder.path)
                coordinator = coordinator_for(config, clients, backend, privacy_state)
                last = run_rounds(
                    coordinator, folder, state, self.callback, self.progress, self.warnings
                )
            self.warnings.save(folder)
        return replace(_outcome(folder, last.round), _network=own_network_class(config))


def _outcome(folder: RunFolder, rounds_done: int) -> Run:
    if not (evaluation := kept_evaluation(folder, rounds_done)):
        return Run(folder.path)
    failed = failures_in(evaluation) + failures_in(evaluation.get("confirmed", {}))
    failures = {each.get("name") or f"client {each['client']}": each["cause"] for each in failed}
    worst = -math.inf if failures else evaluation["worst_return"]
    return Run(folder.path, evaluation["mean_return"], worst, failures, evaluation.get("cut") or 0)


def _refuse_a_used_folder(folder: RunFolder) -> None:
    if not folder.checkpoint.exists():
        refuse_foreign_files(folder)
    if folder.holds_a_run():
        raise BadInput(
            f"{folder.path} already holds a run. Choose another folder, "
            f"or continue it with: {folder.command('resume')}"
        )


def _starting_from_last(config: Config) -> Config:
    if not config.start_from:
        raise BadInput("--last chooses the policy that --start-from begins at, so give both.")
    trained = Path(config.start_from)
    checkpoint = RunFolder(trained).checkpoint if trained.is_dir() else trained
    return with_values(config, {"start_from": str(checkpoint)})


@contextmanager
def _resumable(folder: RunFolder) -> Iterator[None]:
    cure = f"Continue with: {folder.command('resume')}"
    try:
        yield
    except KeyboardInterrupt:
        log.warning(f"Interrupted. {cure}")
        raise
    except OSError as error:
        cure = f" What was saved is whole. {cure}" if folder.holds_a_run() else ""
        raise RunFailed(f"The run in {folder.path} cannot go on: {error}.{cure}") from error


def _check_resumable(config: Config, state: State, folder: RunFolder) -> None:
    if config.federation.rounds < state.round:
        raise BadInput(
            f"{folder.path} has done {state.round} rounds already. "
            f"rounds is the new total, so it cannot be {config.federation.rounds}."
        )
    if not config.population.founders <= state.clients <= (config.population.clients or 0):
        raise BadInput(
            f"The checkpoint has {state.clients} clients, and the settings now give "
            f"{config.population.clients}. For a changed fleet, train anew with start_from."
        )
    if (
        config.population.keep_alive or state.keep_alive
    ) and 0 < state.round < config.federation.rounds:
        log.warning("Every environment that was kept alive restarts from a reset here.")


def _name_of(source: Source, config: Config) -> str:
    if isinstance(source, Config):
        return source.preset or "run"
    if is_environment(source):
        name = source if isinstance(source, str) else getattr(source, "__name__", "run")
        return re.split("[:/]", name)[-1].strip("<>")
    assert not callable(source)
    laid_over = source in preset_names() and config.preset != source
    return f"{source}-{config.preset}" if laid_over else Path(source).stem


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
