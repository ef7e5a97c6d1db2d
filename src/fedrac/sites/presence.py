"""What the coordinator knows of one site: whether it is there, and what it is doing."""

import asyncio
import math
import time
from dataclasses import dataclass, field
from time import monotonic

from fedrac.core.spaces import Spaces
from fedrac.federation.outcomes import Outcome
from fedrac.federation.tasks import Task

SECONDS_TO_RECONNECT = 2.0


@dataclass
class Session:
    """One site, as the coordinator sees it."""

    key: str | None = None  # of the process that joined last
    spaces: Spaces | None = None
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
