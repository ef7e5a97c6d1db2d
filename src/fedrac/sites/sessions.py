"""Which sites are here, and which tasks are open. It lives on the server's event loop."""

import asyncio
import logging
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from fedrac.config import Config
from fedrac.core.errors import RunFailed
from fedrac.core.spaces import Spaces
from fedrac.federation.outcomes import Failure, FailureCode, Outcome, Report
from fedrac.federation.server.availability import Membership
from fedrac.federation.server.participation import quorum
from fedrac.federation.state import State
from fedrac.federation.tasks import Describe, Task
from fedrac.population.clients import held_out
from fedrac.sites import protocol
from fedrac.sites.handout import Handout
from fedrac.sites.protocol import Refusal
from fedrac.sites.roster import Members
from fedrac.sites.settings import check_diagnostics

SECONDS_TO_RECONNECT = 2.0

log = logging.getLogger("fedrac")

SECONDS_BETWEEN_LOOKS = 0.5  # at the roster and the clock, which change without a word
SHOWN_SITES = 10
BEATS_IN_A_DEADLINE = 4
SHORTEST_HOLD = 0.1
SET_BY_FIRST = "The first site to join set them. If that one is wrong, revoke it or serve anew."


@dataclass
class Session:
    """One site, as the coordinator sees it."""

    key: str | None = None  # of the process that joined last
    spaces: Spaces | None = None
    has_controller: bool = False
    heard: float | None = None  # when, by the calendar
    expires: float = -math.inf  # it counts as gone from then on, unless it is heard again
    stepped: float = -math.inf  # when a heartbeat last showed progress, by `monotonic`
    calls: int = 0  # its requests that are being held open
    cut: bool = False  # the last of those was dropped
    late: bool = False  # it missed a deadline, and has not asked for work since
    ticket: str | None = None
    task: Task | None = None  # until it is answered, or its time is up
    asked: float = 0.0  # when that was set, by the calendar
    outcome: Outcome | None = None
    answered: str | None = None  # the last ticket that was
    has_policy: bool = False
    wakeup: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_awaited(self) -> bool:
        """Return whether a round that has its quorum should still wait for the site."""
        return monotonic() < self.expires and not self.late

    @property
    def is_present(self) -> bool:
        """Return whether a round may draw the site."""
        return self.is_awaited and not self.cut

    def hear(self, silence: float) -> None:
        """Note that the site lives, and is due to be heard again within `silence` seconds."""
        self.heard = time.time()
        self.expires = monotonic() + silence
        self.cut = False

    def drop(self, seconds: float = SECONDS_TO_RECONNECT) -> None:
        self.cut, self.expires = True, min(self.expires, monotonic() + seconds)

    def wake(self) -> None:
        self.wakeup.set()
        self.wakeup = asyncio.Event()


class Sessions:
    """Every site's session, shared by the sites' requests and the coordinator's rounds."""

    def __init__(self, config: Config, members: Members, spaces: Spaces | None, run: str) -> None:
        """Begin with no site. Without `spaces`, the first site to join sets them."""
        self.config = config
        self.members = members
        self.spaces = spaces
        self.run = run  # its identity
        self.sites: dict[int, Session] = defaultdict(Session)
        self.latest: State | None = None
        self.handout: Handout | None = None  # once the run has ended
        self._slow: set[int] = set()  # sites that have been waited for past a deadline
        self.closed = False
        self._news = asyncio.Event()

    # What the sites do

    def admit(self, client: int, spaces: Spaces) -> None:
        """Refuse spaces that are not the run's."""
        if spaces != (rule := self.spaces or self._described(but=client) or spaces):
            words = f"its spaces are not the run's: {spaces.contrast(rule)}."
            raise Refusal(
                protocol.OTHER_SPACES, words if self.spaces else f"{words} {SET_BY_FIRST}"
            )

    def join(self, client: int, spaces: Spaces, has_controller: bool) -> str:
        site = self.sites[client]
        if site.is_present:
            log.warning(f"{self.label(client)} has joined again, and replaces its older process.")
        site.key = secrets.token_hex(16)
        site.spaces = spaces
        site.has_controller = has_controller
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

    def hear_from(self, site: Session, ready: bool = True) -> None:
        """Note a request from a site. One that is not `ready` for work is only a heartbeat."""
        if not site.is_present:
            self._news.set()
        site.hear(protocol.MISSED_BEATS * self.beat)
        site.late &= not ready

    def task_for(self, site: Session, ticket: str) -> Task:
        if site.task is None or site.ticket != ticket:
            fault = "twice" if site.answered == ticket else "too late for its round"
            raise Refusal(protocol.LEFT_OUT, f"its report came {fault}.")
        return site.task

    def answer(self, site: Session, outcome: Outcome) -> None:
        site.task, site.outcome, site.answered = None, outcome, site.ticket
        self._news.set()

    def leave(self, site: Session, has_policy: bool) -> None:
        site.has_policy |= has_policy and self.handout is not None
        site.drop(0)
        self._news.set()

    @property
    def beat(self) -> float:
        """Return the seconds between a site's heartbeats. A large fleet's are slower."""
        wanted = len(self.members.invited()) / protocol.BEATS_A_SECOND
        return min(max(protocol.BEAT_SECONDS, wanted), protocol.POLL_SECONDS)

    @property
    def hold(self) -> float:
        """Return the seconds for which a heartbeat is held open. Several fit in a deadline."""
        return min(self.beat, max(SHORTEST_HOLD, self.config.sites.deadline / BEATS_IN_A_DEADLINE))

    def label(self, client: int) -> str:
        return f"Site {self.members.roster().label(client)}"

    # What the coordinator does

    async def gather(self, seconds_for_all: float) -> None:
        """Wait for every site and, once that time is up, for a quorum."""
        started = monotonic()
        wait = self.config.sites.wait

        def missing() -> list[int]:
            return self._invited(lambda site: not site.key)

        def needed() -> int:
            return quorum(self.config, len(self.members.invited()))

        def enough() -> bool:
            return len(self._invited(lambda site: bool(site.key))) >= needed()

        await self._until(lambda: self._described() is not None, wait)
        check_diagnostics(self.config, self._described())
        left = started + min(seconds_for_all, wait) - monotonic()
        await self._until(lambda: not missing(), left)
        await self._until(enough, started + wait - monotonic())
        if not enough():
            raise RunFailed(
                f"federation.quorum needs {needed()} of the {len(self.members.invited())} sites. "
                f"Not joined within sites.wait = {wait:g} s: {self._listed(missing())}."
            )
        if missing():
            log.warning(f"Going on without sites {self._listed(missing())}, which can still join.")
        self.spaces = self._described()

    async def all_name_controllers(self) -> bool:
        """Return whether every site that has joined names a controller."""
        lacking = self._invited(lambda site: bool(site.key) and not site.has_controller)
        if lacking and self._invited(lambda site: site.has_controller):
            log.warning(
                f"The run starts at random, as these sites name no controller: "
                f"{self._listed(lacking)}. A site that names one needs --allow-random for that."
            )
        return not lacking

    async def change_terms(self, config: Config) -> None:
        """Go on with other settings. If the start is another, have the sites join again first."""
        is_another = config.federation.start != self.config.federation.start
        self.config = config
        if not is_another:
            return
        joined = self._invited(lambda site: bool(site.key))
        for site in self.sites.values():
            site.key = None
            site.drop(0)
            site.wake()
        await self._until(lambda: all(self.sites[c].key for c in joined), config.sites.deadline)

    async def await_unfinished(self) -> None:
        """Wait for the sites that do not have the final policy yet. No quorum is needed."""

        def awaited() -> list[int]:
            return self._invited(lambda site: not (site.key or site.has_policy))

        await self._until(lambda: not awaited(), self.config.sites.deadline)

    async def membership(self) -> Membership:
        """Wait until enough sites are present for a round's quorum."""
        apart = held_out(self.config.population)
        deadline = self.config.sites.deadline

        def away() -> list[int]:
            return self._invited(lambda site: not site.is_present)

        def lacking() -> int:
            trained = self.members.invited() - apart
            size = min(len(trained), self.config.federation.clients_per_round or 1)
            return quorum(self.config, size) - len(trained.difference(away()))

        if lacking() > 0:
            log.warning(f"Too few sites for a round. Waiting for: {self._listed(away())}.")
            await self._until_deadline(lambda: lacking() <= 0, away)
        if lacking() > 0:
            raise RunFailed(
                f"federation.quorum needs {lacking()} more of the sites for a round. Not back "
                f"within sites.deadline = {deadline:g} s: {self._listed(away())}."
            )
        return Membership(self.members.roster().settings(self.config.population), frozenset(away()))

    async def exchange(self, tasks: Sequence[Task]) -> list[Outcome]:
        """Send each task to its site, and return the outcomes.

        A site that is away is only waited for if the round would fail without it.
        """
        if tasks and isinstance(tasks[0], Describe):  # joining has answered that
            joined = [task for task in tasks if self.sites[task.client].spaces]
            return [Report(t.kind, t.round, t.client, spaces=self.spaces) for t in joined]
        sites = {task.client: self.sites[task.client] for task in tasks}
        for task, site in zip(tasks, sites.values(), strict=True):
            site.task = task
            site.outcome = None
            site.ticket = secrets.token_hex(8)
            site.asked = time.time()
            site.wake()
        needed = max((task.quorum for task in tasks), default=0)

        def settled() -> bool:
            invited = self.members.invited()
            awaited = [site for client, site in sites.items() if site.task and client in invited]
            if any(site.is_awaited for site in awaited):
                return False
            sound = sum(isinstance(site.outcome, Report) for site in sites.values())
            revoked = sum(bool(site.task) for site in sites.values()) - len(awaited)
            lowered = quorum(self.config, len(sites)) - quorum(self.config, len(sites) - revoked)
            return not awaited or sound >= needed - lowered

        def working() -> list[int]:
            return [client for client, site in sites.items() if site.task]

        await self._until_deadline(settled, working)
        return [site.outcome or self._give_up_on(client) for client, site in sites.items()]

    async def hand_out(self, handout: Handout) -> None:
        def waiting() -> list[int]:
            return self._invited(lambda site: not site.has_policy)

        self.handout = handout
        for site in self.sites.values():
            site.wake()
        await self._until_deadline(lambda: not waiting(), waiting)
        if waiting():
            log.warning(
                f"Sites {self._listed(waiting())} have not fetched the final policy. "
                "To offer it again, resume the run."
            )

    async def close(self) -> None:
        self.closed = True
        for site in self.sites.values():
            site.wake()

    def _give_up_on(self, client: int) -> Failure:
        site = self.sites[client]
        site.task = None
        if client not in self.members.invited():
            return Failure(client, "its token is revoked", code=FailureCode.REVOKED, absent=True)
        if not site.is_awaited:
            cause = "it is still late" if site.late else "it is not connected"
            return Failure(client, cause, absent=True)
        site.late = True
        cause = f"it missed sites.deadline = {self.config.sites.deadline:g} s"
        return Failure(client, cause, absent=True)

    def _described(self, but: int | None = None) -> Spaces | None:
        others = self.members.invited() - {but}
        return next((x.spaces for c, x in self.sites.items() if x.spaces and c in others), None)

    def _invited(self, condition: Callable[[Session], bool]) -> list[int]:
        return sorted(client for client in self.members.invited() if condition(self.sites[client]))

    def _listed(self, clients: Sequence[int]) -> str:
        names = list(map(self.members.roster().label, clients[:SHOWN_SITES]))
        if len(clients) > SHOWN_SITES:
            names.append("…")
        return ", ".join(names) or "the revoked ones"

    async def _until_deadline(
        self, condition: Callable[[], bool], awaited: Callable[[], list[int]]
    ) -> None:
        """Wait for `condition`, until no `awaited` site has stepped for a whole deadline."""
        deadline = self.config.sites.deadline
        await self._until(condition, deadline)
        while not condition():
            since = monotonic() - deadline
            stepping = [client for client in awaited() if self.sites[client].stepped > since]
            if not stepping:
                return
            if new := [client for client in stepping if client not in self._slow]:
                self._slow.update(new)
                log.warning(
                    f"Waiting past sites.deadline = {deadline:g} s for sites that are still "
                    f"stepping: {self._listed(new)}."
                )
            await self._until(condition, max(self.sites[c].stepped for c in stepping) - since)

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        end = monotonic() + seconds
        while not condition() and (left := end - monotonic()) > 0:
            self._news.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), min(left, SECONDS_BETWEEN_LOOKS))
