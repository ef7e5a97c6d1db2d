"""The life of a site: join, answer tasks with its own environment, and keep the policy."""

import logging
import re
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fedrac.backends import OpenBackend
from fedrac.backends.local import processes
from fedrac.config import Config
from fedrac.core.errors import BadInput, RunFailed
from fedrac.federation.outcomes import Failure, FailureCode
from fedrac.federation.tasks import Task
from fedrac.sites import protocol, wire
from fedrac.sites.descriptions import encode_spaces
from fedrac.sites.invitation import certificate_hash
from fedrac.sites.link import Link, Reply, beating, say_goodbye
from fedrac.sites.participant import Owner, Participant
from fedrac.sites.protocol import Refusal
from fedrac.sites.settings import Limits, most_reply_bytes
from fedrac.sites.site_store import Output
from fedrac.store.site import is_held, read_site_record

log = logging.getLogger("fedrac")


class _Terms(NamedTuple):
    run: str  # its identity
    settings: bytes


def take_part(
    link: Link,
    own: Config,
    out: Path | None,
    limits: Limits | None = None,
    open_backend: OpenBackend = partial(processes, workers=1),  # noqa: B008
    last: bool = False,
) -> Path:
    """Work until the run is over, and return the file that holds this site's policy.

    Args:
        link: The line to the coordinator.
        own: The site's own settings, which name its environment.
        out: The file for the latest policy and, at the end, the best. None is the default one.
        limits: The most that the coordinator may ask for.
        open_backend: What runs the site's tasks.
        last: Whether `out` should end as the last policy, in place of the best.
    """
    owner = Owner(own, Output(out, last), limits or Limits())
    try:
        terms: _Terms | None = _ask_terms(link)
        while terms is not None:
            client, config = _accept(link, owner, terms)
            with open_backend(config, [{}] * (client + 1)) as backend:
                site = _Site(link, Participant(owner, terms.run, client, config, backend))
                terms = site.work_on(terms)
    except Refusal as refusal:
        kind = RunFailed if refusal.status == protocol.REPLACED else BadInput
        raise kind(f"The coordinator refuses this site: {refusal}") from None
    except (BadInput, KeyboardInterrupt):
        if link.session:  # only now that the environment is closed
            say_goodbye(link, "/away")
        raise
    return owner.out.path


def _ask_terms(link: Link) -> _Terms:
    reply = link.ask("/terms")
    return _Terms(_word(reply, protocol.RUN_HEADER), reply.body)


def _accept(link: Link, owner: Owner, terms: _Terms) -> tuple[int, Config]:
    """Return the site's number and its settings, once no other command holds its folder.

    An older process of this site ends when it hears of this one, and only then lets go.
    """
    client, config = owner.accept(terms.settings, terms.run)
    if is_held(folder := Path(config.site.folder or "")):
        log.warning(f"Waiting for another command to let go of the environment of {folder}.")
        if older := read_site_record(folder):
            link.ask("/join", older.spaces.encode())
    while is_held(Path(config.site.folder or "")):
        time.sleep(0.2)
        client, config = owner.accept(terms.settings, terms.run)  # another run may take the folder
    return client, config


class _Site:
    def __init__(self, link: Link, participant: Participant) -> None:
        self.link = link
        self.participant = participant
        self.store = participant.store
        self._most_bytes = most_reply_bytes(
            participant.config, participant.spaces, participant.sizes
        )

    def work_on(self, terms: _Terms) -> _Terms | None:
        """Return None when the run is over, or the new terms of a restarted coordinator."""
        while (current := _ask_terms(self.link)) == terms:
            try:
                self._join(terms)
                with beating(self.link, self.store.folder.path):
                    self._work()
                say_goodbye(self.link, "/leave")
                return None
            except Refusal as refusal:
                if refusal.status != protocol.JOIN_AGAIN:
                    raise
        return current

    def _join(self, terms: _Terms) -> None:
        has_controller = self.participant.config.population.controller
        headers = {protocol.CONTROLLER_HEADER: "1"} if has_controller else {}
        reply = self.link.ask("/join", encode_spaces(self.participant.spaces), headers=headers)
        self.link.session = _word(reply, protocol.SESSION_HEADER)
        has_no_identity = terms.run == certificate_hash(self.link.certificate)
        self.store.open(joins=True, may_be_anothers=has_no_identity)
        how = f" {self.link.way}" if self.link.way.proxy else ""
        _tell(f"Joined {self.link.url} as site {self.participant.client}{how}")
        _tell(f"The latest policy and this site's metrics are kept in {self.store.folder.path}")

    def _work(self) -> None:
        reply: Reply | None = None
        while True:
            if not (reply and reply.body):
                reply = self._ask_for_work("/task")
            elif (ticket := _word(reply, protocol.TICKET_HEADER)) == protocol.FINAL_TICKET:
                self._finish(reply.body)
                return
            else:
                task = self.participant.receive(reply.body, _imitation(reply))
                reply = None if ticket == protocol.LATEST_TICKET else self._answer(ticket, task)

    def _finish(self, policy: bytes) -> None:
        best = self.link.ask("/task/best", most_bytes=self._most_bytes)
        self.participant.finish(policy, best.body, _imitation(best))

    def _ask_for_work(self, path: str, report: bytes | None = None) -> Reply:
        headers = {protocol.HAS_HEADER: self.store.has}
        return self.link.ask(path, report, most_bytes=self._most_bytes, headers=headers)

    def _answer(self, ticket: str, task: Task) -> Reply | None:
        """Run the task and report on it. The reply may hold the next one."""
        outcome = self.participant.run(task)
        is_hopeless = isinstance(outcome, Failure) and outcome.code == FailureCode.BAD_INPUT
        path = f"/report/{ticket}"
        report = wire.encode_outcome(outcome, self.participant.config)
        reply = None
        try:
            if is_hopeless:
                self.link.ask(path, report, headers={protocol.LEAVING_HEADER: "1"})
            else:
                reply = self._ask_for_work(path, report)
        except Refusal as refusal:
            if refusal.status != protocol.LEFT_OUT:
                raise
            log.warning(f"{self.participant.occasion(task)}: the coordinator says that {refusal}")
        if is_hopeless:
            raise BadInput("This site stops, as no later round can mend that.")
        return reply


def _tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _imitation(reply: Reply) -> str:
    return str(reply.headers.get(protocol.IMITATION_HEADER, ""))


def _word(reply: Reply, header: str) -> str:
    if not re.fullmatch(r"[a-z0-9]{1,64}", word := reply.headers.get(header, "")):
        raise RunFailed(f"The coordinator's {header} header is malformed.")
    return word
