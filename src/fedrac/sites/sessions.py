"""Which sites are here, and which tasks are open. It lives on the server's event loop."""

import asyncio
import logging
import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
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
from fedrac.sites.session import Job, Session
from fedrac.sites.settings import check_diagnostics

log = logging.getLogger("fedrac")

SECONDS_BETWEEN_LOOKS = 0.5  # at the roster and the clock, which change without a word
SHOWN_SITES = 10
BEATS_IN_A_DEADLINE = 4
SHORTEST_HOLD = 0.1
SET_BY_FIRST = "The first site to join set them. If that one is wrong, revoke it or serve anew."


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
        if not site.jobs or site.jobs[0].ticket != ticket:
            fault = "twice" if site.answered == ticket else "too late for its round"
            raise Refusal(protocol.LEFT_OUT, f"its report came {fault}.")
        return site.jobs[0].sent

    def answer(self, site: Session, outcome: Outcome) -> None:
        job = site.jobs.popleft()
        job.outcome = outcome
        site.answered = job.ticket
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

        await self.until(lambda: self._described() is not None, wait)
        check_diagnostics(self.config, self._described())
        left = started + min(seconds_for_all, wait) - monotonic()
        await self.until(lambda: not missing(), left)
        await self.until(enough, started + wait - monotonic())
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
        await self.until(lambda: all(self.sites[c].key for c in joined), config.sites.deadline)

    async def await_unfinished(self) -> None:
        """Wait for the sites that do not have the final policy yet. No quorum is needed."""

        def awaited() -> list[int]:
            return self._invited(lambda site: not (site.key or site.has_policy))

        await self.until(lambda: not awaited(), self.config.sites.deadline)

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
            await self.until_deadline(lambda: lacking() <= 0, away)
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
        jobs = [self.sites[task.client].job_for(task) for task in tasks]

        def working() -> list[int]:
            return [job.task.client for job in jobs if not job.outcome]

        await self.until_deadline(lambda: self.are_settled(jobs), working)
        return [job.outcome or self.give_up_on(job.task.client) for job in jobs]

    def are_settled(self, jobs: Sequence[Job]) -> bool:
        """Return whether there is no one left to wait for, in one exchange's `jobs`."""
        unanswered = [job.task.client for job in jobs if not job.outcome]
        invited = self.members.invited()
        awaited = [self.sites[client] for client in unanswered if client in invited]
        if any(site.is_awaited for site in awaited):
            return False
        sound = sum(isinstance(job.outcome, Report) for job in jobs)
        needed = max((job.task.quorum for job in jobs), default=0)
        revoked = len(unanswered) - len(awaited)
        lowered = quorum(self.config, len(jobs)) - quorum(self.config, len(jobs) - revoked)
        return not awaited or sound >= needed - lowered

    async def hand_out(self, handout: Handout) -> None:
        def waiting() -> list[int]:
            return self._invited(lambda site: not site.has_policy)

        self.handout = handout
        for site in self.sites.values():
            site.jobs.clear()  # a late one can no longer count
            site.wake()
        await self.until_deadline(lambda: not waiting(), waiting)
        if waiting():
            log.warning(
                f"Sites {self._listed(waiting())} have not fetched the final policy. "
                "To offer it again, resume the run."
            )

    async def close(self) -> None:
        self.closed = True
        for site in self.sites.values():
            site.wake()

    def give_up_on(self, client: int) -> Failure:
        """End all of a site's open jobs with a failure, and return that."""
        failure = self._why_silent(client)
        jobs = self.sites[client].jobs
        while jobs:
            jobs.popleft().outcome = failure
        return failure

    def _why_silent(self, client: int) -> Failure:
        site = self.sites[client]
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

    async def until_deadline(
        self, condition: Callable[[], bool], awaited: Callable[[], list[int]]
    ) -> None:
        """Wait for `condition`, until no `awaited` site has stepped for a whole deadline."""
        deadline = self.config.sites.deadline
        await self.until(condition, deadline)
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
            await self.until(condition, max(self.sites[c].stepped for c in stepping) - since)

    async def until(self, condition: Callable[[], bool], seconds: float) -> None:
        end = monotonic() + seconds
        while not condition() and (left := end - monotonic()) > 0:
            self._news.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), min(left, SECONDS_BETWEEN_LOOKS))
