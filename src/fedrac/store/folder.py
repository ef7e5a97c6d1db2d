"""The files of a run, and the lock that lets one process at a time write them."""

import itertools
import json
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedrac.config import Config, load_config
from fedrac.config.sources import to_table, to_toml
from fedrac.core.arrays import damaged
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.files import PARTIAL_SUFFIX, check_format, write_whole
from fedrac.federation.server.modes import mode_of
from fedrac.federation.state import State
from fedrac.learners.models import model_for, policy_of
from fedrac.models.policy import POLICY_FILE, Policy, save_policy
from fedrac.store.checkpoint import load_checkpoint, save_checkpoint
from fedrac.store.metrics import METRICS_FILE

EVALUATION_FORMAT_VERSION = 1
LOCK_FILE = ".lock"
TABLE_COPY = "clients.table.csv"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.checkpoint = path / "checkpoint.safetensors"
        self.policy = path / POLICY_FILE
        self.evaluation = path / "evaluation.json"
        self.metrics = path / METRICS_FILE

    def command(self, name: str) -> str:
        return f"fedrac {name} {shlex.quote(str(self.path))}"

    def holds_a_run(self) -> bool:
        return any(file.exists() for file in (self.config, self.checkpoint, self.policy))

    def remove_if_bare(self) -> None:
        """Leave nothing behind of a run that never began."""
        with suppress(OSError):
            if {file.name for file in self.path.iterdir()} <= {LOCK_FILE, TABLE_COPY}:
                shutil.rmtree(self.path)

    def write_config(self, config: Config) -> None:
        """A table is copied in, so that later edits to it cannot change the run."""
        table = to_table(config)
        if config.population.table:
            write_whole(self.path / TABLE_COPY, Path(config.population.table).read_bytes())
            table["population"]["table"] = TABLE_COPY
        write_whole(self.config, to_toml(table))

    def read_config(self, overrides: Mapping[str, Any] | None = None) -> Config:
        if not self.config.is_file():
            raise BadInput(
                f"{self.path} holds no run: it has no config.toml. Start one with train."
            )
        return load_config(self.config, overrides)

    def write_state(self, config: Config, state: State) -> None:
        save_checkpoint(state, self.checkpoint)
        if mode_of(config).has_policy:
            save_policy(policy_in(config, state), self.policy)

    def read_state(self, config: Config) -> State:
        state = load_checkpoint(self.checkpoint)
        sizes = {name: weights.size for name, weights in state.weights.items()}
        if sizes != model_for(config, state.spaces).sizes:
            raise BadInput(
                f"The networks in {self.checkpoint} do not fit the settings. "
                "Use the hidden layers that it was trained with."
            )
        return state

    def write_evaluation(self, evaluation: dict[str, Any]) -> None:
        versioned = evaluation | {"format_version": EVALUATION_FORMAT_VERSION}
        write_whole(self.evaluation, json.dumps(versioned, allow_nan=False))

    def read_evaluation(self) -> dict[str, Any] | None:
        """The latest one, with each client's return."""
        if not self.evaluation.is_file():
            return None
        try:
            evaluation = json.loads(self.evaluation.read_bytes())
            version = evaluation["format_version"]
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(self.evaluation, error) from error
        check_format(self.evaluation, version, EVALUATION_FORMAT_VERSION)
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
        lock.acquire()
    except Timeout:
        raise BadInput(f"Another process is writing {folder}. Wait for it, or stop it.") from None
    except (FileExistsError, NotADirectoryError):
        raise BadInput(f"{folder} cannot be a folder: a file is in the way.") from None
    except PermissionError:
        raise BadInput(f"There is no permission to write {folder}.") from None
    except OSError as error:
        raise RunFailed(f"Cannot write {folder}: {error.strerror}.") from error
    try:
        for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
            leftover.unlink()
        yield
    finally:
        lock.release()


def unused_folder(name: str) -> Path:
    """runs/NAME, or runs/NAME-2 and so on."""
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not RunFolder(path := Path("runs", name)).holds_a_run())
