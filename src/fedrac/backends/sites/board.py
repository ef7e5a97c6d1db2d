"""Which sites are here, and which tasks are open. It lives on the server's event loop."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from fedrac.backends.sites import protocol
from fedrac.backends.sites.protocol import Refusal
from fedrac.backends.sites.roster import Tokens
from fedrac.config import Config
from fedrac.errors import RunFailed
from fedrac.federation.coordinator import quorum
from fedrac.federation.messages import Failure, Outcome, Report, Task
from fedrac.spaces import Spaces

log = logging.getLogger("fedrac")

SECONDS_BETWEEN_LOOKS = 0.5  # at the roster, which changes without a word
SHOWN_SITES = 10


@dataclass
class Seat:
    """One site's place, whichever of its processes holds it."""

    session: str | None = None
    spaces: Spaces | None = None
    absent: bool = True  # not heard from since the start, or since it missed a deadline
    ticket: str | None = None
    task: Task | None = None  # until it is answered, or its time is up
    outcome: Outcome | None = None
    answered: str | None = None  # the last ticket that was
    has_policy: bool = False
    bell: asyncio.Event = field(default_factory=asyncio.Event)

    def ring(self) -> None:
        self.bell.set()
        self.bell = asyncio.Event()


class Board:
    def __init__(self, config: Config, tokens: Tokens, spaces: Spaces | None) -> None:
        """With no `spaces` from a checkpoint, those of the first site to join set the rule."""
        self.config, self.tokens, self.spaces = config, tokens, spaces
        self.seats = [Seat() for _ in range(config.population.clients or 0)]
        self.policy: bytes | None = None
        self.closed = False
        self._news = asyncio.Event()

    # What the sites do

    def join(self, client: int, spaces: Spaces) -> str:
        seat = self.seats[client]
        others = (other.spaces for other in self.seats if other.spaces and other is not seat)
        if spaces != (rule := self.spaces or next(others, spaces)):
            difference = spaces.contrast(rule)
            raise Refusal(protocol.OTHER_SPACES, f"its spaces are not the run's: {difference}.")
        if seat.session:
            log.warning(f"Site {client} has joined again, and replaces its older process.")
        seat.session, seat.spaces = secrets.token_hex(16), spaces
        seat.ring()
        self.hear_from(seat)
        return seat.session

    def seat_of(self, client: int, session: str) -> Seat:
        seat = self.seats[client]
        if seat.session is None:
            raise Refusal(protocol.JOIN_AGAIN, "the coordinator has restarted.")
        if seat.session != session:
            raise Refusal(protocol.REPLACED, "another process has joined with its invitation.")
        return seat

    def hear_from(self, seat: Seat) -> None:
        if seat.absent:
            seat.absent = False
            self._news.set()

    def task_for(self, seat: Seat, ticket: str) -> Task:
        if seat.task is None or seat.ticket != ticket:
            fault = "twice" if seat.answered == ticket else "too late for its round"
            raise Refusal(protocol.LEFT_OUT, f"its report came {fault}.")
        return seat.task

    def answer(self, seat: Seat, outcome: Outcome) -> None:
        seat.task, seat.outcome, seat.answered = None, outcome, seat.ticket
        self._news.set()

    def leave(self, seat: Seat) -> None:
        seat.has_policy = self.policy is not None
        self._news.set()

    # What the coordinator does

    async def gather(self, seconds_for_all: float) -> None:
        """Wait for every site and, once that time is up, for a quorum."""
        started, wait = monotonic(), self.config.sites.wait
        needed = quorum(self.config, len(self.seats))

        def enough() -> bool:
            return sum(seat.session is not None for seat in self.seats) >= needed

        def missing() -> list[int]:
            return [client for client in self._invited() if not self.seats[client].session]

        await self._until(lambda: not missing(), min(seconds_for_all, wait))
        if missing():
            await self._until(enough, started + wait - monotonic())
        if not enough():
            raise RunFailed(
                f"federation.quorum needs {needed} of the {len(self.seats)} sites. Not joined "
                f"within sites.wait = {wait:g} s: {_listed(missing()) or 'the revoked ones'}."
            )
        if missing():
            log.warning(f"Going on without sites {_listed(missing())}, which can still join.")
        self.spaces = next(seat.spaces for seat in self.seats if seat.spaces)

    async def exchange(self, tasks: Sequence[Task]) -> list[Outcome]:
        """An absent site is only waited for if the round would fail without it."""
        if tasks and tasks[0].kind == "describe":  # joining has answered that
            joined = [task for task in tasks if self.seats[task.client].spaces]
            return [Report(t.kind, t.round, t.client, spaces=self.spaces) for t in joined]
        seats = {task.client: self.seats[task.client] for task in tasks}
        for task, seat in zip(tasks, seats.values(), strict=True):
            seat.task, seat.outcome, seat.ticket = task, None, secrets.token_hex(8)
            seat.ring()
        trains = any(task.kind == "train" for task in tasks)
        needed = quorum(self.config, self.config.federation.clients_per_round or 0) if trains else 0

        def settled() -> bool:
            invited = self.tokens.invited()
            awaited = [seat for client, seat in seats.items() if seat.task and client in invited]
            sound = sum(isinstance(seat.outcome, Report) for seat in seats.values())
            return not awaited or (sound >= needed and all(seat.absent for seat in awaited))

        await self._until(settled, self.config.sites.deadline)
        return [seat.outcome or self._give_up_on(client) for client, seat in seats.items()]

    async def hand_out(self, policy: bytes) -> None:
        def waiting() -> list[int]:
            return [client for client in self._invited() if not self.seats[client].has_policy]

        self.policy = policy
        for seat in self.seats:
            seat.ring()
        await self._until(lambda: not waiting(), self.config.sites.deadline)
        if waiting():
            log.warning(
                f"Sites {_listed(waiting())} have not fetched the final policy. "
                "To offer it again, resume the run."
            )

    async def close(self) -> None:
        self.closed = True
        for seat in self.seats:
            seat.ring()

    def _give_up_on(self, client: int) -> Failure:
        seat = self.seats[client]
        cause = f"it missed sites.deadline = {self.config.sites.deadline:g} s"
        if client not in self.tokens.invited():
            cause = "its token is revoked"
        elif seat.absent:
            cause = "it is not connected"
        seat.task, seat.absent = None, True
        return Failure(client, cause)

    def _invited(self) -> list[int]:
        return sorted(client for client in self.tokens.invited() if client < len(self.seats))

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        end = monotonic() + seconds
        while not condition() and (left := end - monotonic()) > 0:
            self._news.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), min(left, SECONDS_BETWEEN_LOOKS))


def _listed(clients: Iterable[int]) -> str:
    names = list(map(str, clients))
    return ", ".join(names[:SHOWN_SITES]) + ", …" * (len(names) > SHOWN_SITES)
