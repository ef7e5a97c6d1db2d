"""The files of a run, and the lock that lets one process at a time write them."""

import errno
import filecmp
import hashlib
import os
import shlex
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

from fedrac.config import Config, Population, load_config
from fedrac.config.sources import to_table, to_toml
from fedrac.core.arrays import Arrays
from fedrac.core.documents import checked, read_json, write_json
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.files import OWNER_ONLY, read_bytes, remove_scratch_files, write_atomic
from fedrac.core.seeds import generator
from fedrac.federation.server.modes import mode_of
from fedrac.federation.state import EVERY_CLIENT, Imitation, State
from fedrac.learners.limits import COST_CRITIC, cost_critics
from fedrac.learners.registry import learner_for, policy_of
from fedrac.models.policy import Policy
from fedrac.models.policy_file import (
    CHECKPOINT_FILE,
    LAST_FILE,
    POLICY_FILE,
    SHARED_FILE,
    save_policy,
)
from fedrac.population.clients import Params
from fedrac.population.table import MAX_BYTES
from fedrac.store.checkpoint import load_checkpoint, save_checkpoint
from fedrac.store.evaluation import Evaluation
from fedrac.store.metrics import METRICS_FILE
from fedrac.store.provenance import PROVENANCE_FILE

CLIENTS_FORMAT_VERSION = 1
EVALUATION_FORMAT_VERSION = 1
LOCK_FILE = ".lock"
PERSONALISATION_FILE = "personalisation.json"
TABLE_COPY = "clients.table.csv"


class Origin(BaseModel):
    """The settings that drew the clients, but for their number."""

    seed: int
    vary: dict[str, Any]
    maps: str | None = None
    table_sha256: str | None = None
    table_encoding: str | None = None

    @property
    def table(self) -> tuple[str | None, str | None]:
        return self.table_sha256, self.table_encoding


class Fleet(BaseModel):
    """A run's clients as they were drawn, so that no later reader of a table changes them."""

    origin: Origin
    clients: list[Params] = Field(min_length=1)

    @property
    def rows(self) -> list[Params]:
        """Return each client's arguments that came from the table."""
        varied = self.origin.vary
        return [{k: x for k, x in params.items() if k not in varied} for params in self.clients]


def origin_of(population: Population) -> Origin:
    """Return the settings that decide which clients are drawn, with a hash of any table."""
    origin = Origin(**population.model_dump(include=set(Origin.model_fields), exclude_none=True))
    if population.table:
        with suppress(BadInput):  # whoever needs its rows will say why there are none
            table = read_bytes(Path(population.table), MAX_BYTES)
            origin.table_sha256 = hashlib.sha256(table).hexdigest()
    return origin


class RunFolder:
    """The paths of a run's files, and the methods that read and write them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.clients = path / "clients.json"
        self.checkpoint = path / CHECKPOINT_FILE
        self.start = path / "start.safetensors"  # while a start from the controller is under way
        self.policy = path / POLICY_FILE
        self.last_policy = path / LAST_FILE
        self.shared_policy = path / SHARED_FILE
        self.evaluation = path / "evaluation.json"
        self.references = path / "references.json"
        self.best_policy = path / "best.safetensors"
        self.best_checkpoint = path / "best-checkpoint.safetensors"
        self.best_evaluation = path / "best.json"
        self.metrics = path / METRICS_FILE
        self.provenance = path / PROVENANCE_FILE
        self.table = path / TABLE_COPY
        self.warnings = path / "warnings.json"
        self.steps = path / "steps.json"
        self.report = path / "report.html"

    @property
    def networks(self) -> tuple[Path, ...]:
        """Return the files that hold trained weights."""
        policies = self.policy, self.best_policy, self.last_policy, self.shared_policy
        return self.checkpoint, self.best_checkpoint, *policies

    @property
    def client_files(self) -> tuple[Path, ...]:
        """Return the files that tell something of single clients."""
        settings = self.config, self.clients, self.table
        scores = self.evaluation, self.best_evaluation, self.references, self.metrics, self.steps
        return *settings, *scores, self.checkpoint, self.best_checkpoint, self.warnings, self.report

    @property
    def is_private(self) -> bool:
        """Return whether only the owner can read config.toml. All `client_files` follow it."""
        return self.config.is_file() and not self.config.stat().st_mode & stat.S_IRWXG

    def command(self, name: str) -> str:
        return f"fedrac {name} {shlex.quote(str(self.path))}"

    def holds_a_run(self) -> bool:
        files = self.config, self.path / PERSONALISATION_FILE, *self.networks
        return any(file.exists() for file in files)

    def keeps_best(self) -> bool:
        """Return whether the folder hands over its best policy.

        A run that is under way, or that ended before version 0.2, hands over its last.
        """
        if not self.best_checkpoint.is_file():
            return False
        if not self.policy.is_file():
            return True
        return self.best_policy.is_file() and filecmp.cmp(self.policy, self.best_policy, False)

    def remove_scores(self) -> None:
        """Delete the scores of an earlier run in this folder, so that none of them can count."""
        for file in (self.evaluation, self.references, self.best_evaluation, self.steps):
            file.unlink(missing_ok=True)

    def write_config(self, config: Config, private: bool = False) -> None:
        """Store the settings. A table is copied in, so that later edits cannot change the run."""
        table = to_table(config) | {"derived": config.derived}
        private = private or config.is_confidential or self.is_private
        if config.population.table:
            if not self.is_own_table(config):
                write_atomic(self.table, Path(config.population.table).read_bytes(), private)
            table["population"]["table"] = TABLE_COPY
        write_atomic(self.config, to_toml(table), private)
        if private:
            for file in filter(Path.is_file, self.client_files):
                file.chmod(OWNER_ONLY)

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
        return config.population.table == str(self.table.resolve())

    def write_clients(self, config: Config, clients: Sequence[Params]) -> None:
        fleet = {"origin": origin_of(config.population).model_dump(), "clients": clients}
        private = config.is_confidential or self.is_private
        write_json(self.clients, fleet, CLIENTS_FORMAT_VERSION, private)

    def read_clients(self) -> Fleet:
        return checked(self.clients, read_json(self.clients, CLIENTS_FORMAT_VERSION), Fleet)

    def write_state(self, config: Config, state: State) -> None:
        """Store the checkpoint and the latest policy of a run that is under way."""
        save_checkpoint(state, self.checkpoint, self.is_private)
        if not mode_of(config).has_policy:
            return
        if state.has_private_parts:
            outdated = [self.policy, self.best_policy, self.last_policy]
        elif has_client_policies(config, state):
            save_policy(policy_in(config, state), self.shared_policy)
            outdated = [self.policy, self.best_policy, self.last_policy]
        else:
            save_policy(policy_in(config, state), self.policy)
            outdated = [self.shared_policy, self.last_policy]
        for file in outdated:
            file.unlink(missing_ok=True)

    def read_state(self, config: Config, checkpoint: Path | None = None) -> State:
        """Return a checkpoint's state, or raise BadInput if it does not fit the settings."""
        state = load_checkpoint(checkpoint := checkpoint or self.checkpoint)
        if (trained := state.spaces.correction) != config.safety.max_correction:
            had = f"= {trained:g}" if trained else "left out"
            raise BadInput(f"{checkpoint} was trained with safety.max_correction {had}. Keep that.")
        state = replace(state, weights=_with_cost_critics(config, state))
        sizes = {name: weights.size for name, weights in state.weights.items()}
        if (sizes, state.activation) != (
            learner_for(config, state.spaces).sizes,
            config.ppo.activation,
        ):
            raise BadInput(
                f"The networks in {checkpoint} do not fit the settings. "
                "Use the hidden layers and the activation that it was trained with, and any "
                "network.memory, network.module or federation.learner."
            )
        return state

    def read_imitation(self, config: Config) -> Imitation | None:
        """Return how this run's own start from the controller went, if it had one."""
        has_one = config.imitates and self.checkpoint.exists()
        return self.read_state(config).imitation if has_one else None

    def write_evaluation(self, evaluation: dict[str, Any]) -> None:
        write_json(self.evaluation, evaluation, EVALUATION_FORMAT_VERSION, self.is_private)

    def read_evaluation(self) -> dict[str, Any] | None:
        """Return the latest evaluation, with each client's return, or None."""
        if not self.evaluation.is_file():
            return None
        evaluation = read_json(self.evaluation, EVALUATION_FORMAT_VERSION)
        checked(self.evaluation, evaluation, Evaluation)
        return evaluation


def _with_cost_critics(config: Config, state: State) -> Arrays:
    """Return the state's networks, with a cost critic for each of today's limits and no other."""
    wanted = cost_critics(config)
    kept = {
        name: weights
        for name, weights in state.weights.items()
        if name in wanted or config.has_own_learner or not name.startswith(COST_CRITIC)
    }
    if kept.keys() >= set(wanted):
        return kept
    fresh = learner_for(config, state.spaces).initial_weights(generator(config.seed, "weights"))
    return {name: fresh[name] for name in wanted} | kept


def has_client_policies(config: Config, state: State) -> bool:
    """Return whether the run has no one policy that every client was scored with."""
    return state.has_client_policies or config.federation.statistics == "per-client"


def policy_in(config: Config, state: State, client: int = EVERY_CLIENT) -> Policy:
    """Return the federation's policy in `state`, or the one that `client` would run."""
    actor = state.actor_of(client)
    statistics = state.statistics_of(client)
    return policy_of(config, state.spaces, actor, statistics, state.round)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make and hold `folder`. The system frees the lock however the process ends."""
    lock = FileLock(folder / LOCK_FILE, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError
        if (folder / LOCK_FILE).is_file() and (folder / LOCK_FILE).stat().st_size:
            raise BadInput(f"{folder / LOCK_FILE} is not fedrac's lock. Choose another folder.")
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
