"""The backend whose clients are remote sites."""

import json
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedrac.config import Config
from fedrac.federation.outcomes import Outcome
from fedrac.federation.server.availability import Availability, Membership
from fedrac.federation.state import State
from fedrac.federation.tasks import Backend, Task
from fedrac.population.clients import Params
from fedrac.sites import roster as rosters
from fedrac.sites.clock import SitesClock
from fedrac.sites.endpoint import Endpoint, open_endpoint
from fedrac.sites.handout import Handout
from fedrac.sites.link import LONGEST_PAUSE
from fedrac.sites.roster import INVITES_FOLDER, note_begun
from fedrac.sites.server import Call, serving
from fedrac.sites.sessions import Sessions
from fedrac.sites.settings import check_diagnostics
from fedrac.sites.status import StatusFile, serving_lock
from fedrac.store.best import read_best_evaluation, starting_checkpoint, stops_early
from fedrac.store.folder import RunFolder

__all__ = ["Endpoint", "at_sites"]

SECONDS_TO_CALL_AGAIN = LONGEST_PAUSE + 1


@contextmanager
def at_sites(
    config: Config, clients: Sequence[Params], folder: Path, endpoint: Endpoint | None = None
) -> Iterator[Backend]:
    """Serve the run in `folder`, and yield the backend once enough sites have joined."""
    run = RunFolder(folder)
    state = run.read_state(config) if run.checkpoint.exists() else None
    trained = state
    if not state and config.start_from:
        trained = run.read_state(config, starting_checkpoint(config.start_from))
    check_diagnostics(config, trained.spaces if trained else None)
    listener, roster, identity = open_endpoint(folder, endpoint or Endpoint(), config.population)
    spaces = trained.spaces if trained else None
    sessions = Sessions(config, rosters.Members(folder), spaces, identity)
    certificate = folder / roster.certificate_file
    key = folder / roster.key_file
    done = state.round if state else 0
    total = config.federation.rounds
    best = read_best_evaluation(run)
    is_over = (state is not None and done >= total) or stops_early(config, done, best)
    status = StatusFile(folder, total, done, is_over)
    for client in status.finished:
        sessions.sites[client].has_policy = True
    with (
        listener,
        serving_lock(folder),
        serving(sessions, listener, certificate, key, status) as call,
    ):
        _tell(f"Listening on {roster.host}, port {roster.port}. Sites call {roster.url}")
        listening_since = time.monotonic()
        if not state:
            count = len(roster.hashes)
            _tell(f"Give each of the {count} sites its file in {folder / INVITES_FOLDER}")
            _tell(f"There, run: {_join_command(config)}")
            if config.sites.start_is_open:
                _tell("If every site adds --controller CODE, the run starts from those.")
            call(sessions.gather(config.sites.wait))
        elif not is_over:
            call(sessions.gather(config.sites.deadline))
        elif best and "confirmed" not in best:
            call(sessions.await_unfinished())
        yield _Sites(sessions, call, folder)
        if status.finished:  # any of them may be calling again, for a policy that it has lost
            time.sleep(max(0, listening_since + SECONDS_TO_CALL_AGAIN - time.monotonic()))
        _tell(f"Handing out the final policy, for up to {config.sites.deadline:g} s")
        call(sessions.hand_out(Handout(run, sessions.config)))


class _Sites(Availability):
    def __init__(self, sessions: Sessions, call: Call, folder: Path) -> None:
        self._folder = folder
        self._sessions = sessions
        self._call = call
        self.availability = self
        self.clock = SitesClock(sessions, call)

    def __call__(self, tasks: Sequence[Task]) -> Sequence[Outcome]:
        return self._call(self._sessions.exchange(tasks))

    def membership(self) -> Membership:
        return self._call(self._sessions.membership())

    def all_name_controllers(self) -> bool:
        return self._call(self._sessions.all_name_controllers())

    def change_terms(self, config: Config) -> None:
        self._call(self._sessions.change_terms(config))

    def publish(self, state: State) -> None:
        if self._sessions.latest is None:
            note_begun(self._folder, self._sessions.run)
        self._sessions.latest = state


def _join_command(config: Config) -> str:
    """Return the least that a site must type, with the flags that the run holds it to."""
    words = ["fedrac", "join", "FILE", "--env", "ENV"]
    if config.starts_from == "logs":
        words += ["--logs", "FILE"]
    if config.starts_from == "controller" or config.needs_controller:
        words += ["--controller", "CODE"]
    if config.safety.guard:
        words += ["--guard", "CODE"]
    if config.population.keep_alive:
        words.append("--keep-alive")
    for wrapper in config.population.wrappers:
        words += ["--wrapper", wrapper["name"] if len(wrapper) == 1 else _inline_toml(wrapper)]
    return shlex.join(words)


def _inline_toml(value: object) -> str:
    if isinstance(value, dict):
        pairs = (f"{json.dumps(key)}={_inline_toml(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)


def _tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
