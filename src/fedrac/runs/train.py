"""Start a run, or carry one on."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fedrac.backends import OpenBackend
from fedrac.backends.dask.clients import on_cluster
from fedrac.backends.local import processes
from fedrac.backends.sites.roster import is_served
from fedrac.config import Config, Source, load_config
from fedrac.config.sources import read_settings
from fedrac.config.tags import with_values
from fedrac.core.errors import BadInput, RunFailed, import_extra
from fedrac.federation.server.coordinator import Coordinator
from fedrac.federation.server.records import Record
from fedrac.federation.state import State
from fedrac.models.policy import Policy, load_policy
from fedrac.population.maps import check_maps
from fedrac.population.params import Params
from fedrac.presets import preset_names
from fedrac.runs.loop import Callback, run_rounds
from fedrac.runs.reopen import reopen
from fedrac.runs.resolve import resolve
from fedrac.store.folder import RunFolder, locked, unused_folder
from fedrac.store.ledger import discard_ledger, open_ledger
from fedrac.store.metrics import read_metrics
from fedrac.store.site import read_membership

log = logging.getLogger("fedrac")


@dataclass(frozen=True)
class Run:
    """A finished run. Its returns are the last evaluation's, or None if there was none.

    They leave out any held-out clients.
    """

    folder: Path
    mean_return: float | None
    worst_return: float | None

    @property
    def metrics(self) -> list[Record]:
        """A dict for each round, as in metrics.jsonl."""
        return list(read_metrics(self.folder))

    @property
    def policy(self) -> Policy:
        return load_policy(self.folder)


def train(
    source: Source,
    out: str | os.PathLike[str] | None = None,
    *,
    order: str | None = None,
    strategy: str | type | None = None,
    rounds: int | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Run:
    """Train one policy.

    Args:
        source: A preset's name, the path of a settings file, or a Config.
        out: The run's folder. By default it is a new one under runs/.
        order: Overrides federation.order.
        strategy: Overrides federation.strategy, with a name or a subclass of FedAvg.
        rounds: Overrides federation.rounds.
        seed: Overrides the run's seed.
        settings: Overrides any setting by its dotted name, as in {"ppo.steps": 1024}.
        workers: How many processes run the clients. It never changes the result.
        scheduler: A Dask client or address, in place of `workers`.
        callback: Gets each round's metrics, once that round is saved in the folder. If it raises,
            the run stops and can be resumed.
        progress: Whether to show progress on standard error.
    """
    named = {
        "federation.order": order,
        "federation.strategy": strategy,
        "federation.rounds": rounds,
        "seed": seed,
    }
    config = load_config(source, {**(settings or {}), **_given(named)})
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
    controller: Any = None,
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
        controller: Likewise.
        workers: As for `train`, and so are `scheduler`, `callback` and `progress`.
    """
    code = {"population.env": env, "federation.strategy": strategy}
    code |= {"ppo.loss": loss, "federation.transform": transform}
    code |= {"population.controller": controller}
    overrides = _given({"federation.rounds": rounds} | code)
    backend = choose_backend(workers, scheduler)
    if is_served(path := Path(folder)):
        if workers or scheduler or env:
            raise BadInput(f"{path} runs on its own sites, so it takes no workers or scheduler.")
        at_sites = import_extra("fedrac.backends.sites.backend", "sites").at_sites
        backend = partial(at_sites, folder=path)
    return carry_on(path, overrides, backend, callback, progress)


def choose_backend(workers: int | None, scheduler: Any) -> OpenBackend:
    if scheduler is None:
        return partial(processes, workers=workers)
    if workers is not None:
        raise BadInput("Give workers or a scheduler, not both. A cluster has its own workers.")
    return partial(on_cluster, scheduler=scheduler)


def start(
    config: Config,
    path: Path,
    open_backend: OpenBackend,
    callback: Callback | None = None,
    progress: bool = False,
) -> Run:
    config, clients = resolve(config)
    check_maps(config, clients)
    folder, existed = RunFolder(path), path.exists()
    with locked(path):
        if folder.holds_a_run():
            raise BadInput(
                f"{path} already holds a run. Choose another folder, "
                f"or continue it with: {folder.command('resume')}"
            )
        discard_ledger(path)
        try:
            return _finish(config, clients, folder, None, open_backend, callback, progress)
        except (BadInput, RunFailed) as error:
            # A run that never began must not stand in the way of the mended command.
            disk_failed = isinstance(error, RunFailed) and isinstance(error.__cause__, OSError)
            if not (folder.checkpoint.exists() or disk_failed):
                folder.config.unlink(missing_ok=True)
                discard_ledger(path)
                if not existed:
                    folder.remove_if_bare()
            raise


def carry_on(
    path: Path,
    overrides: Mapping[str, Any],
    open_backend: OpenBackend,
    callback: Callback | None = None,
    progress: bool = False,
) -> Run:
    folder = RunFolder(path)
    if read_membership(path):
        raise BadInput(f"{path} is a site's folder. To take part again, repeat: fedrac join")
    config, clients = reopen(folder, overrides)
    if "references" not in read_settings(folder.config).get("evaluation", {}):
        config = with_values(config, {"evaluation.references": []})  # it began without any
    with locked(path):
        state = None
        if folder.checkpoint.exists() or folder.policy.exists():
            state = folder.read_state(config)
            _check_resumable(config, state, folder)
        return _finish(config, clients, folder, state, open_backend, callback, progress)


def _finish(
    config: Config,
    clients: Sequence[Params],
    folder: RunFolder,
    state: State | None,
    open_backend: OpenBackend,
    callback: Callback | None,
    progress: bool,
) -> Run:
    with _resumable(folder):
        ledger = open_ledger(folder.path, config, has_begun=state is not None)
        folder.write_clients(config, clients)
        folder.write_config(config)
        with open_backend(config, clients) as backend:
            coordinator = Coordinator(config, clients, backend, ledger)
            last = run_rounds(coordinator, folder, state, callback, progress)
    evaluation = folder.read_evaluation() or {}
    if evaluation.get("round") != last.round:
        evaluation = {}
    return Run(folder.path, evaluation.get("mean_return"), evaluation.get("worst_return"))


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
    if not config.population.founders <= len(state.betas) <= (config.population.clients or 0):
        raise BadInput(
            f"The checkpoint has {len(state.betas)} clients, and the settings now give "
            f"{config.population.clients}. For a changed fleet, train anew with start_from."
        )
    if config.population.keep_alive and 0 < state.round < config.federation.rounds:
        log.warning("With population.keep_alive, every environment restarts from a reset here.")


def _name_of(source: Source, config: Config) -> str:
    if isinstance(source, Config):
        return source.preset or "run"
    laid_over = source in preset_names() and config.preset != source
    return f"{source}-{config.preset}" if laid_over else Path(source).stem


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
