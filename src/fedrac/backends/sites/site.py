"""The life of a site: join, answer tasks with its own environment, and keep the final policy."""

import logging
import os
import re
import sys
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from fedrac.backends import OpenBackend
from fedrac.backends.local import processes
from fedrac.backends.sites import protocol, wire
from fedrac.backends.sites.descriptions import encode_spaces
from fedrac.backends.sites.features import FULLER_REPORTS, known_to
from fedrac.backends.sites.link import Link, Reply
from fedrac.backends.sites.protocol import Malformed, Refusal
from fedrac.backends.sites.settings import Limits, check_limits, decode_settings
from fedrac.config import Config
from fedrac.core.errors import BadInput, RunFailed
from fedrac.core.files import replacing
from fedrac.core.spaces import Spaces
from fedrac.federation.messages import FORGOT, Backend, Failure, Outcome, Task, with_local_settings
from fedrac.learners.models import model_for
from fedrac.models.policy import load_policy, save_policy
from fedrac.population.context import describe_context, own_context
from fedrac.population.params import Params, show_params

log = logging.getLogger("fedrac")


def take_part(
    link: Link,
    own: Config,
    out: Path,
    limits: Limits | None = None,
    open_backend: OpenBackend = partial(processes, workers=1),  # noqa: B008
    context: Params | None = None,
) -> None:
    """Work until the run is over, and save its policy at `out`.

    `own` names the environment. `context` has the values that are not among its arguments.
    """
    if out.is_dir() or not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise BadInput(f"The policy cannot be saved at {out}. Give --out a file's name.")
    try:
        settings: bytes | None = link.ask("/terms").body
        while settings is not None:
            client, config = decode_settings(settings, own)
            told = own_context(config.population.context, own.population.kwargs, context or {})
            with open_backend(config, [{}] * (client + 1)) as backend:
                site = _Site(link, config, client, backend, out, limits or Limits(), told)
                settings = site.work_on(settings)
    except Refusal as refusal:
        kind = RunFailed if refusal.status == protocol.REPLACED else BadInput
        raise kind(f"The coordinator refuses this site: {refusal}") from None


class _Site:
    def __init__(
        self,
        link: Link,
        config: Config,
        client: int,
        backend: Backend,
        out: Path,
        limits: Limits,
        context: Params,
    ):
        self.link, self.config, self.client = link, config, client
        self.backend, self.out, self.limits = backend, out, limits
        self._fuller_reports = False
        self._warn_once = lru_cache(1024)(log.warning)
        self.context = context
        self.spaces = replace(self._describe(), context=describe_context(config.population, []))
        self.spaces.told.encode(context)  # refuses an unknown category before joining
        if context:
            log.warning(
                f"The policy is told {show_params(context)}. The coordinator can work that out "
                "from this site's updates."
            )
        check_limits(config, self.spaces, limits)
        self._sizes = model_for(config, self.spaces).sizes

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
        print(f"Joined {self.link.url} as site {self.client}", file=sys.stderr, flush=True)

    def _work(self) -> None:
        most_bytes = wire.most_task_bytes(self.spaces, self._sizes) + protocol.MAX_JSON_BYTES
        while True:
            reply = self.link.ask("/task", most_bytes=most_bytes)
            if not reply.body:
                continue
            if (ticket := _word(reply, protocol.TICKET_HEADER)) == protocol.FINAL_TICKET:
                self._keep(reply.body)
                return
            try:
                task = wire.decode_task(reply.body, self.client, self.spaces, self._sizes)
            except Malformed as error:
                raise RunFailed(f"The coordinator's task is refused: {error}.") from None
            check_limits(with_local_settings(self.config, task.settings), self.spaces, self.limits)
            self._report(ticket, task, self._run(task))

    def _run(self, task: Task) -> Outcome:
        [outcome] = self.backend([replace(task, context=self.context)])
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
            print(f"{when}: return {score:.1f}", file=sys.stderr, flush=True)

    def _keep(self, policy: bytes) -> None:
        with replacing(self.out) as scratch:
            scratch.write_bytes(policy)
            try:
                fits = (final := load_policy(scratch)).spaces == self.spaces
            except (BadInput, RecursionError):
                fits = False
            if not fits:
                raise RunFailed("The coordinator's final policy is damaged, or has other spaces.")
            if final.wrappers != self.config.population.wrappers:  # only this site knows its own
                save_policy(replace(final, wrappers=self.config.population.wrappers), scratch)
        with suppress(ConnectionError, Refusal):  # the last site to leave may find it gone
            self.link.ask_once("/leave", b"")


def _word(reply: Reply, header: str) -> str:
    if not re.fullmatch(r"[a-z0-9]{1,64}", word := reply.headers.get(header, "")):
        raise RunFailed(f"The coordinator's {header} header is malformed.")
    return word
