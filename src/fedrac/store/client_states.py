"""Keep each client's own state between rounds, in a site's folder or a simulated run's.

A task names the version that the coordinator has committed, and its report brings the next. So
each client has two files, which it writes in alternation. If a round does not count, or is lost in
a kill, the version that it began from is still there.

Between a round's exchanges, the state so far is held in memory.

A real site never sends its state. A simulated client's travels between a worker and this folder.
"""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedrac.config import Config
from fedrac.core.arrays import Arrays, load_arrays, save_arrays, stored_version
from fedrac.core.errors import BadInput
from fedrac.federation.outcomes import Outcome, Report
from fedrac.federation.tasks import Backend, Collect, Task, Train
from fedrac.learners.protocol import Exchange
from fedrac.learners.registry import keeps_client_state

log = logging.getLogger("fedrac")

FORMAT_VERSION = 1
CLIENT_STATES_FOLDER = "client-states"
POOLED = "pooled"  # owns the state of the one learner in that mode


def with_client_states(config: Config, backend: Backend, folder: Path) -> Backend:
    """Return `backend`, with its clients' states kept in `folder` if they may have any."""
    is_served = config.population.env is None  # each site then keeps its own
    if is_served or not keeps_client_state(config):
        return backend
    return _ClientStates(backend, folder / CLIENT_STATES_FOLDER, is_site=bool(config.site.folder))


class _ClientStates:
    """A backend that adds each client's state to its task, and takes the next out of its report."""

    def __init__(self, backend: Backend, folder: Path, is_site: bool) -> None:
        self._backend = backend
        self._folder = folder
        self._is_site = is_site
        self._round = 0
        self._so_far: dict[int, dict[tuple[bool, int], Arrays]] = {}  # by client and place in it

    def __call__(self, tasks: Sequence[Task]) -> list[Outcome]:
        asked = {task.client: task for task in tasks}
        outcomes = []
        for outcome in self._backend([self._with_state(task) for task in tasks]):
            task = asked[outcome.client]
            if isinstance(outcome, Report):
                if isinstance(task, Train | Collect):
                    self._keep(task, outcome.client_state)
                outcome = replace(outcome, client_state={})
            outcomes.append(outcome)
        return outcomes

    def _keep(self, task: Train | Collect, state: Arrays) -> None:
        owner, version = _owner_and_version(task)
        if isinstance(task, Collect) or task.ends_round or owner == POOLED:
            self._write(owner, version + 1, state)
        else:
            self._so_far.setdefault(task.client, {})[task.place_in_round] = state

    def _with_state(self, task: Task) -> Task:
        if not isinstance(task, Train | Collect):
            return task
        owner, version = _owner_and_version(task)
        state = self._read(owner, version) if version else {}
        if isinstance(task, Collect):
            return replace(task, client_state=state)
        if task.round < self._round and task.exchange == Exchange():  # a late one
            return replace(task, client_state=state)
        if task.round != self._round:
            self._round = task.round
            self._so_far = {}
        so_far = self._so_far.get(task.client, {})
        if earlier := [place for place in so_far if place < task.place_in_round]:
            state |= so_far[max(earlier)]
        return replace(task, client_state=state)

    def _read(self, client: int | str, version: int) -> Arrays:
        """Return a stored state. A site that has lost it begins again, as with a new computer."""
        file = self._file(client, version)
        if file.is_file():
            arrays, facts = load_arrays(file, "client state", FORMAT_VERSION)
            if facts["version"] == version:
                return arrays
        if not self._is_site:
            raise BadInput(f"The run cannot go on without client {client}'s state, from {file}.")
        log.warning(f"This site's state is not in {file}, so it begins with an empty one.")
        return {}

    def _write(self, client: int | str, version: int, arrays: Arrays) -> None:
        file = self._file(client, version)
        if os.path.lexists(file) and not stored_version(file):
            raise BadInput(f"fedrac did not write {file}, and would overwrite it. Move it away.")
        self._folder.mkdir(0o700, exist_ok=True)  # even its files' names show who took part
        facts = {"version": version}
        save_arrays(file, arrays, "client state", FORMAT_VERSION, facts, private=True)

    def _file(self, client: int | str, version: int) -> Path:
        return self._folder / f"{client}-{'odd' if version % 2 else 'even'}.safetensors"


def _owner_and_version(task: Train | Collect) -> tuple[int | str, int]:
    if isinstance(task, Train) and task.rollout:
        return POOLED, task.round - 1
    return task.client, task.state_version
