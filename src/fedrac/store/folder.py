"""The files of a run, and the lock that lets one process at a time write them."""

import errno
import itertools
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedrac.config import Config, load_config
from fedrac.config.sources import to_table, to_toml
from fedrac.core.documents import checked, read_json, write_json
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.files import remove_scratch_files, write_whole
from fedrac.federation.server.modes import mode_of
from fedrac.federation.state import Imitation, State
from fedrac.learners.models import model_for, policy_of
from fedrac.models.policy import POLICY_FILE, Policy, save_policy
from fedrac.population.params import Params
from fedrac.store.checkpoint import load_checkpoint, save_checkpoint
from fedrac.store.clients import Fleet, origin_of
from fedrac.store.evaluation import Evaluation
from fedrac.store.metrics import METRICS_FILE

CLIENTS_FORMAT_VERSION = 1
EVALUATION_FORMAT_VERSION = 1
LOCK_FILE = ".lock"
PERSONALISATION_FILE = "personalisation.json"
TABLE_COPY = "clients.table.csv"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.clients = path / "clients.json"
        self.checkpoint = path / "checkpoint.safetensors"
        self.policy = path / POLICY_FILE
        self.evaluation = path / "evaluation.json"
        self.references = path / "references.json"
        self.best_policy = path / "best.safetensors"
        self.best_checkpoint = path / "best-checkpoint.safetensors"
        self.best_evaluation = path / "best.json"
        self.metrics = path / METRICS_FILE

    def command(self, name: str) -> str:
        return f"fedrac {name} {shlex.quote(str(self.path))}"

    def holds_a_run(self) -> bool:
        files = self.config, self.checkpoint, self.policy, self.path / PERSONALISATION_FILE
        return any(file.exists() for file in files)

    def remove_if_bare(self) -> None:
        """Leave nothing behind of a run that never began."""
        with suppress(OSError):
            bare = {LOCK_FILE, TABLE_COPY, self.clients.name}
            if {file.name for file in self.path.iterdir()} <= bare:
                shutil.rmtree(self.path)

    def remove_scores(self) -> None:
        """Before a first round, so that none of an earlier run in this folder can count."""
        bests = self.best_evaluation, self.best_checkpoint, self.best_policy
        for file in (self.evaluation, self.references, *bests):
            file.unlink(missing_ok=True)

    def write_config(self, config: Config) -> None:
        """A table is copied in, so that later edits to it cannot change the run."""
        table = to_table(config) | {"derived": config.derived}
        if config.population.table:
            if not self.is_own_table(config):
                write_whole(self.path / TABLE_COPY, Path(config.population.table).read_bytes())
            table["population"]["table"] = TABLE_COPY
        write_whole(self.config, to_toml(table))

    def read_config(self, overrides: Mapping[str, Any] | None = None) -> Config:
        if (self.path / PERSONALISATION_FILE).is_file():
            raise BadInput(
                f"{self.path} was made by fedrac personalise. Repeat that command to go on with it."
            )
        if not self.config.is_file():
            raise BadInput(
                f"{self.path} holds no run: it has no config.toml. Start one with train."
            )
        return load_config(self.config, overrides)

    def is_own_table(self, config: Config) -> bool:
        return config.population.table == str((self.path / TABLE_COPY).resolve())

    def write_clients(self, config: Config, clients: Sequence[Params]) -> None:
        fleet = {"origin": origin_of(config.population).model_dump(), "clients": clients}
        write_json(self.clients, fleet, CLIENTS_FORMAT_VERSION)

    def read_clients(self) -> Fleet:
        return checked(self.clients, read_json(self.clients, CLIENTS_FORMAT_VERSION), Fleet)

    def write_state(self, config: Config, state: State) -> None:
        save_checkpoint(state, self.checkpoint)
        if mode_of(config).has_policy:
            save_policy(policy_in(config, state), self.policy)

    def read_state(self, config: Config, checkpoint: Path | None = None) -> State:
        state = load_checkpoint(checkpoint := checkpoint or self.checkpoint)
        sizes = {name: weights.size for name, weights in state.weights.items()}
        if (sizes, state.activation) != (
            model_for(config, state.spaces).sizes,
            config.ppo.activation,
        ):
            raise BadInput(
                f"The networks in {checkpoint} do not fit the settings. "
                "Use the hidden layers and the activation that it was trained with."
            )
        return state

    def read_imitation(self, config: Config) -> Imitation | None:
        """How this run's own start from the controller went, if it had one."""
        has_one = config.federation.start == "controller" and not config.start_from
        return self.read_state(config).imitation if has_one and self.checkpoint.exists() else None

    def write_evaluation(self, evaluation: dict[str, Any]) -> None:
        write_json(self.evaluation, evaluation, EVALUATION_FORMAT_VERSION)

    def read_evaluation(self) -> dict[str, Any] | None:
        """The latest one, with each client's return."""
        if not self.evaluation.is_file():
            return None
        evaluation = read_json(self.evaluation, EVALUATION_FORMAT_VERSION)
        checked(self.evaluation, evaluation, Evaluation)
        return evaluation


def policy_in(config: Config, state: State, client: int = -1) -> Policy:
    """The federation's policy, or the one that `client` would run."""
    actor, statistics = state.weights_of(client)["actor"], state.statistics_of(client)
    return policy_of(config, state.spaces, actor, statistics, state.round)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make and hold `folder`. The system frees the lock however the process ends."""
    lock = FileLock(folder / LOCK_FILE, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError
        lock.acquire()
    except Timeout:
        raise BadInput(f"Another process is writing {folder}. Wait for it, or stop it.") from None
    except (FileExistsError, NotADirectoryError):
        raise BadInput(f"{folder} cannot be a folder: a file is in the way.") from None
    except OSError as error:
        if isinstance(error, PermissionError) or error.errno == errno.EROFS:
            cure = "Allow it, or use another folder."
            raise BadInput(f"There is no permission to write {folder}. {cure}") from None
        raise RunFailed(f"Cannot write {folder}: {error.strerror}.") from error
    try:
        remove_scratch_files(folder)
        yield
    finally:
        lock.release()


def unused_folder(name: str) -> Path:
    """runs/NAME, or runs/NAME-2 and so on."""
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not RunFolder(path := Path("runs", name)).holds_a_run())
