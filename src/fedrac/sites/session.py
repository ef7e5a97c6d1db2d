"""One site as the coordinator sees it: whether it is there, and what it has been asked."""

import asyncio
import math
import secrets
import time
from collections import deque
from dataclasses import dataclass, field
from time import monotonic

from fedrac.core.spaces import Spaces
from fedrac.federation.outcomes import Outcome
from fedrac.federation.tasks import Task

SECONDS_TO_RECONNECT = 2.0


@dataclass
class Job:
    """A task that a site has been given, and what came of it."""

    task: Task
    sent: Task  # as the site gets it, which may be in full
    outcome: Outcome | None = None
    ticket: str = field(default_factory=lambda: secrets.token_hex(8))
    asked: float = field(default_factory=time.time)  # when, by the calendar
    began: float = field(default_factory=monotonic)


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
    jobs: deque[Job] = field(default_factory=deque)  # the open ones, oldest first
    ahead: Job | None = None  # one that was given before its exchange: see clock.py
    answered: str | None = None  # the last ticket that had its report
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

    def job_for(self, task: Task) -> Job:
        """Return the job that already holds `task`, or else give the site a new one."""
        if self.ahead and self.ahead.task is task:
            return self.ahead
        return self.give(Job(task, task))

    def give(self, job: Job) -> Job:
        self.jobs.append(job)
        self.wake()
        return job

    def wake(self) -> None:
        self.wakeup.set()
        self.wakeup = asyncio.Event()
