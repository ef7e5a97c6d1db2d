"""The life of a site: join, answer tasks with its own environment, and keep the policy."""

import hashlib
import logging
import os
import re
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from fedrac.backends import OpenBackend
from fedrac.backends.local import processes
from fedrac.backends.sites import protocol, wire
from fedrac.backends.sites.descriptions import encode_spaces
from fedrac.backends.sites.features import FULLER_REPORTS, known_to
from fedrac.backends.sites.keeper import Keeper
from fedrac.backends.sites.link import Link, Reply
from fedrac.backends.sites.protocol import Malformed, Refusal
from fedrac.backends.sites.settings import Limits, check_limits, decode_settings
from fedrac.config import Config
from fedrac.config.tags import with_values
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.spaces import Spaces
from fedrac.federation.client.noise import check_cap
from fedrac.federation.messages import FORGOT, Backend, Failure, Outcome, Task, with_local_settings
from fedrac.learners.models import model_for
from fedrac.population.context import context_of, describe_context, own_context
from fedrac.population.params import show_params
from fedrac.store.site import Membership, is_held, read_membership, site_folder

log = logging.getLogger("fedrac")


SECONDS_TO_SAY_GOODBYE = 2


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
    if out.is_dir() or not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise BadInput(f"The policy cannot be saved at {out}. Give --out a file's name.")
    given = Path(own.site.folder) if own.site.folder else None
    try:
        settings: bytes | None = link.ask("/terms").body
        while settings is not None:
            client, config = decode_settings(settings, own)
            folder = site_folder(given, out, _coordinator(link), client)
            config = with_values(config, {"site": own.site, "site.folder": str(folder)})
            own_context(config.population.context, own.population.kwargs, own.site.context or {})
            _take_over(link, folder)
            with open_backend(config, [{}] * (client + 1)) as backend:
                site = _Site(link, config, client, backend, out, limits or Limits())
                settings = site.work_on(settings)
    except Refusal as refusal:
        kind = RunFailed if refusal.status == protocol.REPLACED else BadInput
        raise kind(f"The coordinator refuses this site: {refusal}") from None


def _take_over(link: Link, folder: Path) -> None:
    """An older process of this site ends when it hears of this one, and only then lets go."""
    if is_held(folder):
        log.warning(f"Waiting for another command to let go of the environment of {folder}.")
        if older := read_membership(folder):
            link.ask("/join", older.spaces.encode())
        while is_held(folder):
            time.sleep(0.2)


class _Site:
    def __init__(
        self, link: Link, config: Config, client: int, backend: Backend, out: Path, limits: Limits
    ):
        self.link, self.config, self.client = link, config, client
        self.backend, self.limits = backend, limits
        self._fuller_reports = False
        self._warn_once = lru_cache(1024)(log.warning)
        self.spaces = replace(self._describe(), context=describe_context(config.population, []))
        context = context_of(config, config.population.context, {})
        self.spaces.told.encode(context)  # refuses an unknown category before joining
        if context:
            log.warning(
                f"The policy is told {show_params(context)}. The coordinator can work that out "
                "from this site's updates."
            )
        check_limits(config, self.spaces, limits)
        check_cap(config, self.spaces)
        self._sizes = model_for(config, self.spaces).sizes
        spaces = encode_spaces(self.spaces).decode()
        membership = Membership(coordinator=_coordinator(link), site=client, spaces=spaces)
        self.keeper = Keeper(config, self.spaces, membership, out)

    def work_on(self, settings: bytes) -> bytes | None:
        """Return None when the run is over, or the new settings of a restarted coordinator."""
        while (current := self.link.ask("/terms")).body == settings:
            self._fuller_reports = FULLER_REPORTS in known_to(current.headers)
            try:
                self._join()
                self._work()
                return None
            except Refusal as refusal:
                if refusal.status != protocol.JOIN_AGAIN:
                    raise
        return current.body

    def _describe(self) -> Spaces:
        outcome = self._run(Task("describe", 0, self.client))
        if isinstance(outcome, Failure):
            cause = outcome.cause.replace("population.env", "--env")
            raise BadInput(f"{cause}\n{outcome.detail}".rstrip())
        assert outcome.spaces
        return outcome.spaces

    def _join(self) -> None:
        reply = self.link.ask("/join", encode_spaces(self.spaces))
        self.link.session = _word(reply, protocol.SESSION_HEADER)
        self.keeper.open()
        how = f" {self.link.way}" if self.link.way.proxy else ""
        _tell(f"Joined {self.link.url} as site {self.client}{how}")
        _tell(f"The latest policy and this site's metrics are kept in {self.config.site.folder}")

    def _work(self) -> None:
        most_bytes = wire.most_task_bytes(self.spaces, self._sizes) + protocol.MAX_JSON_BYTES
        while True:
            reply = self.link.ask("/task", most_bytes=most_bytes)
            if not reply.body:
                continue
            if (ticket := _word(reply, protocol.TICKET_HEADER)) == protocol.FINAL_TICKET:
                self.keeper.keep_final(reply.body)
                with suppress(ConnectionError, Refusal):  # the last to leave may find it gone
                    self.link.ask_once("/leave", b"", SECONDS_TO_SAY_GOODBYE)
                return
            try:
                task = wire.decode_task(reply.body, self.client, self.spaces, self._sizes)
            except Malformed as error:
                raise RunFailed(f"The coordinator's task is refused: {error}.") from None
            check_limits(with_local_settings(self.config, task.settings), self.spaces, self.limits)
            self.keeper.keep_policy_in(task)
            self.keeper.record(task, outcome := self._run(task))
            self._report(ticket, task, outcome)

    def _run(self, task: Task) -> Outcome:
        [outcome] = self.backend([task])
        for warning in () if isinstance(outcome, Failure) else outcome.warnings:
            self._warn_once(warning)
        return outcome

    def _report(self, ticket: str, task: Task, outcome: Outcome) -> None:
        when = f"Round {task.round}/{self.config.federation.rounds}, {task.kind}"
        when = f"Scoring '{task.player}'" if task.kind == "score" else when
        if isinstance(outcome, Failure) and outcome.cause != FORGOT:
            cause = outcome.cause.replace("population.timeout", "--timeout")
            log.warning(f"{when} failed: {cause}\n{outcome.detail}".rstrip())
        try:
            self.link.ask(f"/report/{ticket}", wire.encode_outcome(outcome, self._fuller_reports))
        except Refusal as refusal:
            if refusal.status != protocol.LEFT_OUT:
                raise
            log.warning(f"{when}: the coordinator says that {refusal}")
        if isinstance(outcome, Failure):
            if outcome.bad_input:
                raise BadInput("This site stops, as no later round can mend that.")
        elif task.last and (score := outcome.metrics.get("return")) is not None:
            _tell(f"{when}: return {score:.1f}")


def _coordinator(link: Link) -> str:
    return hashlib.sha256(link.certificate.encode()).hexdigest()


def _tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _word(reply: Reply, header: str) -> str:
    if not re.fullmatch(r"[a-z0-9]{1,64}", word := reply.headers.get(header, "")):
        raise RunFailed(f"The coordinator's {header} header is malformed.")
    return word
