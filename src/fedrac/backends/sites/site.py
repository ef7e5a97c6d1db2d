"""The life of a site: join, answer tasks with its own environment, and keep the policy."""

import hashlib
import logging
import re
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from fedrac.backends import OpenBackend
from fedrac.backends.local import processes
from fedrac.backends.sites import protocol, wire
from fedrac.backends.sites.critics import most_reply_bytes
from fedrac.backends.sites.descriptions import encode_spaces
from fedrac.backends.sites.features import FULLER_REPORTS, known_to
from fedrac.backends.sites.heartbeat import beating, say_goodbye
from fedrac.backends.sites.link import Link, Reply
from fedrac.backends.sites.participant import Owner, Participant
from fedrac.backends.sites.protocol import HEARTBEATS, Refusal
from fedrac.backends.sites.settings import Limits
from fedrac.config import Config
from fedrac.core.errors import BadInput, RunFailed
from fedrac.federation.messages import Failure, Task
from fedrac.store.site import is_held, read_membership

log = logging.getLogger("fedrac")


def take_part(
    link: Link,
    own: Config,
    out: Path,
    limits: Limits | None = None,
    open_backend: OpenBackend = partial(processes, workers=1),  # noqa: B008
) -> None:
    """Work until the run is over. The latest policy is always at `out`.

    `own` names the environment, and has the site's own settings.
    """
    owner = Owner(own, out, limits or Limits())
    coordinator = hashlib.sha256(link.certificate.encode()).hexdigest()
    try:
        settings: bytes | None = link.ask("/terms").body
        while settings is not None:
            client, config = owner.accept(settings, coordinator)
            _take_over(link, Path(config.site.folder or ""))
            with open_backend(config, [{}] * (client + 1)) as backend:
                site = _Site(link, Participant(owner, coordinator, client, config, backend))
                settings = site.work_on(settings)
    except Refusal as refusal:
        kind = RunFailed if refusal.status == protocol.REPLACED else BadInput
        raise kind(f"The coordinator refuses this site: {refusal}") from None
    except (BadInput, KeyboardInterrupt):
        if link.session:  # only now that the environment is closed
            say_goodbye(link, "/away")
        raise


def _take_over(link: Link, folder: Path) -> None:
    """An older process of this site ends when it hears of this one, and only then lets go."""
    if is_held(folder):
        log.warning(f"Waiting for another command to let go of the environment of {folder}.")
        if older := read_membership(folder):
            link.ask("/join", older.spaces.encode())
        while is_held(folder):
            time.sleep(0.2)


class _Site:
    def __init__(self, link: Link, participant: Participant) -> None:
        self.link, self.participant, self.keeper = link, participant, participant.keeper
        self._known: set[str] = set()  # what the coordinator understands beyond version 1
        self._most_bytes = most_reply_bytes(
            participant.config, participant.spaces, participant.sizes
        )

    def work_on(self, settings: bytes) -> bytes | None:
        """Return None when the run is over, or the new settings of a restarted coordinator."""
        while (current := self.link.ask("/terms")).body == settings:
            self._known = known_to(current.headers)
            try:
                self._join()
                with beating(self.link) if HEARTBEATS in self._known else nullcontext():
                    self._work()
                say_goodbye(self.link, "/leave")
                return None
            except Refusal as refusal:
                if refusal.status != protocol.JOIN_AGAIN:
                    raise
        return current.body

    def _join(self) -> None:
        reply = self.link.ask("/join", encode_spaces(self.participant.spaces))
        self.link.session = _word(reply, protocol.SESSION_HEADER)
        self.keeper.open()
        how = f" {self.link.way}" if self.link.way.proxy else ""
        _tell(f"Joined {self.link.url} as site {self.participant.client}{how}")
        _tell(f"The latest policy and this site's metrics are kept in {self.keeper.folder.path}")

    def _work(self) -> None:
        reply: Reply | None = None
        while True:
            if not (reply and reply.body):
                reply = self._ask_for_work("/task")
            elif (ticket := _word(reply, protocol.TICKET_HEADER)) == protocol.FINAL_TICKET:
                self.keeper.keep_final(reply.body)
                return
            else:
                task = self.participant.receive(reply.body)
                reply = None if ticket == protocol.LATEST_TICKET else self._answer(ticket, task)

    def _ask_for_work(self, path: str, report: bytes | None = None) -> Reply:
        """A coordinator of version 1 ignores the headers, and answers a report with nothing."""
        headers = {protocol.NEXT_HEADER: "1", protocol.HAS_HEADER: self.keeper.has}
        return self.link.ask(path, report, most_bytes=self._most_bytes, headers=headers)

    def _answer(self, ticket: str, task: Task) -> Reply | None:
        """Run the task and report on it. The reply may hold the next one."""
        outcome, reply = self.participant.run(task), None
        is_hopeless = isinstance(outcome, Failure) and outcome.bad_input
        send = self.link.ask if is_hopeless else self._ask_for_work
        report = wire.encode_outcome(outcome, FULLER_REPORTS in self._known)
        try:
            reply = send(f"/report/{ticket}", report)
        except Refusal as refusal:
            if refusal.status != protocol.LEFT_OUT:
                raise
            log.warning(f"{self.participant.occasion(task)}: the coordinator says that {refusal}")
        if is_hopeless:
            raise BadInput("This site stops, as no later round can mend that.")
        return reply


def _tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _word(reply: Reply, header: str) -> str:
    if not re.fullmatch(r"[a-z0-9]{1,64}", word := reply.headers.get(header, "")):
        raise RunFailed(f"The coordinator's {header} header is malformed.")
    return word
