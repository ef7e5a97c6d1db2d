"""Which sites are here, and which tasks are open. It lives on the server's event loop."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from fedrac.backends.sites import protocol
from fedrac.backends.sites.features import ACTION_MASKS, LOCAL_SETTINGS, settings_in_use
from fedrac.backends.sites.protocol import Refusal
from fedrac.backends.sites.roster import Tokens
from fedrac.config import Config
from fedrac.core.errors import RunFailed
from fedrac.core.spaces import Spaces
from fedrac.federation.messages import Failure, Outcome, Report, Task
from fedrac.federation.server.transitions import quorum
from fedrac.federation.server.user_strategy import overrides
from fedrac.rollouts.steps import LEGAL_ACTIONS

log = logging.getLogger("fedrac")

SECONDS_BETWEEN_LOOKS = 0.5  # at the roster, which changes without a word
SHOWN_SITES = 10


@dataclass
class Session:
    """What the coordinator knows of one site."""

    key: str | None = None  # of the process that joined last
    spaces: Spaces | None = None
    absent: bool = True  # not heard from since the start, or since it missed a deadline
    ticket: str | None = None
    task: Task | None = None  # until it is answered, or its time is up
    outcome: Outcome | None = None
    answered: str | None = None  # the last ticket that was
    has_policy: bool = False
    scores: bool = False  # whether its fedrac knows the task "score"
    wakeup: asyncio.Event = field(default_factory=asyncio.Event)

    def wake(self) -> None:
        self.wakeup.set()
        self.wakeup = asyncio.Event()


class Sessions:
    def __init__(self, config: Config, tokens: Tokens, spaces: Spaces | None) -> None:
        """With no `spaces` from a checkpoint, those of the first site to join set the rule."""
        self.config, self.tokens, self.spaces = config, tokens, spaces
        self.sites = [Session() for _ in range(config.population.clients or 0)]
        self.features = settings_in_use(config)
        self.features |= {LOCAL_SETTINGS} if overrides(config, LOCAL_SETTINGS) else set()
        self.features |= {ACTION_MASKS} if spaces and spaces.masked else set()
        self.policy: bytes | None = None
        self.closed = False
        self._news = asyncio.Event()

    # What the sites do

    def join(self, client: int, spaces: Spaces) -> str:
        site = self.sites[client]
        others = (other.spaces for other in self.sites if other.spaces and other is not site)
        if spaces != (rule := self.spaces or next(others, spaces)):
            difference = spaces.contrast(rule)
            raise Refusal(protocol.OTHER_SPACES, f"its spaces are not the run's: {difference}.")
        if site.key:
            log.warning(f"Site {client} has joined again, and replaces its older process.")
        site.key, site.spaces = secrets.token_hex(16), spaces
        site.wake()
        self.hear_from(site)
        return site.key

    def session_of(self, client: int, session: str) -> Session:
        site = self.sites[client]
        if site.key is None:
            raise Refusal(protocol.JOIN_AGAIN, "the coordinator has restarted.")
        if site.key != session:
            raise Refusal(protocol.REPLACED, "another process has joined with its invitation.")
        return site

    def hear_from(self, site: Session) -> None:
        if site.absent:
            site.absent = False
            self._news.set()

    def task_for(self, site: Session, ticket: str) -> Task:
        if site.task is None or site.ticket != ticket:
            fault = "twice" if site.answered == ticket else "too late for its round"
            raise Refusal(protocol.LEFT_OUT, f"its report came {fault}.")
        return site.task

    def answer(self, site: Session, outcome: Outcome) -> None:
        site.task, site.outcome, site.answered = None, outcome, site.ticket
        if isinstance(outcome, Report) and LEGAL_ACTIONS in outcome.metrics:
            self.features.add(ACTION_MASKS)
        self._news.set()

    def leave(self, site: Session) -> None:
        site.has_policy = self.policy is not None
        self._news.set()

    # What the coordinator does

    async def gather(self, seconds_for_all: float) -> None:
        """Wait for every site and, once that time is up, for a quorum."""
        started, wait = monotonic(), self.config.sites.wait
        needed = quorum(self.config, len(self.sites))

        def enough() -> bool:
            return sum(site.key is not None for site in self.sites) >= needed

        def missing() -> list[int]:
            return [client for client in self._invited() if not self.sites[client].key]

        await self._until(lambda: not missing(), min(seconds_for_all, wait))
        if missing():
            await self._until(enough, started + wait - monotonic())
        if not enough():
            raise RunFailed(
                f"federation.quorum needs {needed} of the {len(self.sites)} sites. Not joined "
                f"within sites.wait = {wait:g} s: {_listed(missing()) or 'the revoked ones'}."
            )
        if missing():
            log.warning(f"Going on without sites {_listed(missing())}, which can still join.")
        self.spaces = next(site.spaces for site in self.sites if site.spaces)

    async def exchange(self, tasks: Sequence[Task]) -> list[Outcome]:
        """An absent site is only waited for if the round would fail without it."""
        if tasks and tasks[0].kind == "describe":  # joining has answered that
            joined = [task for task in tasks if self.sites[task.client].spaces]
            return [Report(t.kind, t.round, t.client, spaces=self.spaces) for t in joined]
        unable = {t.client for t in tasks if t.kind == "score" and not self.sites[t.client].scores}
        declined = [task.answer() for task in tasks if task.client in unable]
        tasks = [task for task in tasks if task.client not in unable]
        sites = {task.client: self.sites[task.client] for task in tasks}
        for task, site in zip(tasks, sites.values(), strict=True):
            site.task, site.outcome, site.ticket = task, None, secrets.token_hex(8)
            site.wake()
        needed = max((task.quorum for task in tasks), default=0)

        def settled() -> bool:
            invited = self.tokens.invited()
            awaited = [site for client, site in sites.items() if site.task and client in invited]
            sound = sum(isinstance(site.outcome, Report) for site in sites.values())
            return not awaited or (sound >= needed and all(site.absent for site in awaited))

        await self._until(settled, self.config.sites.deadline)
        outcomes = [site.outcome or self._give_up_on(client) for client, site in sites.items()]
        return [*outcomes, *declined]

    async def hand_out(self, policy: bytes) -> None:
        def waiting() -> list[int]:
            return [client for client in self._invited() if not self.sites[client].has_policy]

        self.policy = policy
        for site in self.sites:
            site.wake()
        await self._until(lambda: not waiting(), self.config.sites.deadline)
        if waiting():
            log.warning(
                f"Sites {_listed(waiting())} have not fetched the final policy. "
                "To offer it again, resume the run."
            )

    async def close(self) -> None:
        self.closed = True
        for site in self.sites:
            site.wake()

    def _give_up_on(self, client: int) -> Failure:
        site = self.sites[client]
        cause = f"it missed sites.deadline = {self.config.sites.deadline:g} s"
        if client not in self.tokens.invited():
            cause = "its token is revoked"
        elif site.absent:
            cause = "it is not connected"
        site.task, site.absent = None, True
        return Failure(client, cause)

    def _invited(self) -> list[int]:
        return sorted(client for client in self.tokens.invited() if client < len(self.sites))

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        end = monotonic() + seconds
        while not condition() and (left := end - monotonic()) > 0:
            self._news.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), min(left, SECONDS_BETWEEN_LOOKS))


def _listed(clients: Iterable[int]) -> str:
    names = list(map(str, clients))
    return ", ".join(names[:SHOWN_SITES]) + ", …" * (len(names) > SHOWN_SITES)
