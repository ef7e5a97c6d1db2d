"""The backend whose clients are remote sites."""

import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedrac.backends.sites import roster as rosters
from fedrac.backends.sites.certificate import checked_certificate, make_certificate
from fedrac.backends.sites.critics import check_diagnostics
from fedrac.backends.sites.invitation import checked_url
from fedrac.backends.sites.roster import INVITES_FOLDER, PRIVATE_FOLDER, Roster
from fedrac.backends.sites.server import Call, listen, serving
from fedrac.backends.sites.sessions import Sessions
from fedrac.backends.sites.status import StatusFile, serving_lock
from fedrac.config import Config, Population
from fedrac.core.errors import BadInput
from fedrac.federation.messages import Backend, Outcome, Task
from fedrac.federation.server.attendance import Attendance, Roll
from fedrac.federation.state import State
from fedrac.population.params import Params
from fedrac.store.best import read_best_evaluation, stops_early
from fedrac.store.folder import RunFolder

LOOPBACK = "127.0.0.1"
EVERY_ADDRESS = ("0.0.0.0", "::")


@dataclass(frozen=True)
class Endpoint:
    """Where and how to listen. What is None stays as the folder has it, or takes a default."""

    host: str | None = None
    port: int | None = None
    url: str | None = None
    certificate: Path | None = None
    key: Path | None = None

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.key is None):
            raise BadInput("Give --certificate and --key together.")
        try:
            checked_url(self.url or f"https://{LOOPBACK}")
        except ValueError as error:
            raise BadInput(f"--url is {self.url}: {error}") from None


@contextmanager
def at_sites(
    config: Config, clients: Sequence[Params], folder: Path, endpoint: Endpoint | None = None
) -> Iterator[Backend]:
    run = RunFolder(folder)
    state = run.read_state(config) if run.checkpoint.exists() else None
    trained = state or (config.start_from and RunFolder(Path(config.start_from)).read_state(config))
    check_diagnostics(config, trained.spaces if trained else None)
    listener, roster = _open(folder, endpoint or Endpoint(), config.population, bool(state))
    sessions = Sessions(config, rosters.Members(folder), trained.spaces if trained else None)
    certificate, key = folder / roster.certificate_file, folder / roster.key_file
    done, total = state.round if state else 0, config.federation.rounds
    best = read_best_evaluation(run)
    is_over = done >= total or stops_early(config, done, best)
    status = StatusFile(folder, total, done, is_over)
    for client in status.finished:
        sessions.sites[client].has_policy = True
    with (
        listener,
        serving_lock(folder),
        serving(sessions, listener, certificate, key, status) as call,
    ):
        _tell(f"Listening on {roster.host}, port {roster.port}. Sites call {roster.url}")
        if not state:
            count = len(roster.hashes)
            _tell(f"Give each of the {count} sites its file in {folder / INVITES_FOLDER}")
            _tell("There, run: fedrac join FILE --env ENV")
            call(sessions.gather(config.sites.wait))
        elif not is_over:
            call(sessions.gather(config.sites.deadline))
        elif best and "confirmed" not in best:
            call(sessions.await_unfinished())
        yield _Sites(sessions, call)
        _tell(f"Handing out the final policy, for up to {config.sites.deadline:g} s")
        call(sessions.hand_out(run.policy.read_bytes()))


class _Sites(Attendance):
    def __init__(self, sessions: Sessions, call: Call) -> None:
        self._sessions, self._call, self.attendance = sessions, call, self

    def __call__(self, tasks: Sequence[Task]) -> Sequence[Outcome]:
        return self._call(self._sessions.exchange(tasks))

    def roll(self) -> Roll:
        return self._call(self._sessions.roll())

    def publish(self, state: State) -> None:
        self._sessions.latest = state


def _open(
    folder: Path, endpoint: Endpoint, population: Population, has_begun: bool
) -> tuple[socket.socket, Roster]:
    """Listen, and invite the sites that never were."""
    with rosters.roster_lock(folder):
        old = rosters.read_roster(folder) if rosters.is_served(folder) else None
        identity = _identity(folder, endpoint, old)
        host = endpoint.host or (old.host if old else LOOPBACK)
        listener = listen(host, endpoint.port or (old.port if old else 0))
        port = listener.getsockname()[1]
        stays = old and (old.host, old.port) == (host, port)
        url = checked_url(endpoint.url or (old.url if old and stays else _url(host, port)))
        roster = Roster(host, port, url, *identity, names=population.names)
        sites = population.clients or 0
        if old:
            roster.hashes = old.hashes if old.has_grown else old.hashes[:sites]
            is_renamed = population.names and not (has_begun or old.has_grown)
            roster.names = population.names if is_renamed else old.names[: len(roster.hashes)]
            roster.has_grown = old.has_grown
            if old.url != url:
                _tell(f"The invitations say {old.url}. Change the url in each to {url}")
        rosters.issue_invitations(folder, roster, range(len(roster.hashes), sites))
        rosters.write_roster(folder, roster)
    return listener, roster


def _identity(folder: Path, endpoint: Endpoint, old: Roster | None) -> tuple[str, str, str]:
    """The certificate, its file and its key's file."""
    if endpoint.certificate and endpoint.key:
        files = str(endpoint.certificate.resolve()), str(endpoint.key.resolve())
    elif old:
        files = old.certificate_file, old.key_file
    else:
        files = f"{PRIVATE_FOLDER}/certificate.pem", f"{PRIVATE_FOLDER}/key.pem"
        make_certificate(folder / files[0], folder / files[1])
    certificate = checked_certificate(folder / files[0], folder / files[1])
    if old and certificate != old.certificate:
        raise BadInput(
            f"{folder / files[0]} is not the certificate in this run's invitations. To change it, "
            f"delete {folder / PRIVATE_FOLDER}, serve again, and hand out the new invitations."
        )
    return certificate, *files


def _url(host: str, port: int) -> str:
    name = socket.gethostname() if host in EVERY_ADDRESS else f"[{host}]" if ":" in host else host
    return f"https://{name}:{port}"


def _tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
