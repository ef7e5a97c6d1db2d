"""Tell whether workers mostly wait, as for a simulator elsewhere, and so how many to have."""

import resource
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

import loky

from fedrac.core.runtime import spare_bytes

LEAST_SECONDS = 2  # of waiting, which is about what a worker takes to start
MOST_WORKERS = 64
RESIDENT_UNIT = 1 if sys.platform == "darwin" else 1024


class Usage(NamedTuple):
    """What a worker has used, over one job or many."""

    computed: float = 0.0  # seconds
    waited: float = 0.0
    resident: int = 0  # bytes, at the most

    def plus(self, other: "Usage") -> "Usage":
        resident = max(self.resident, other.resident)
        return Usage(self.computed + other.computed, self.waited + other.waited, resident)

    def workers_kept_busy(self) -> int:
        """Return how many workers would fill the cores, in at most half of the memory."""
        if self.waited < max(LEAST_SECONDS, self.computed):
            return 0
        for_each_core = int(1 + self.waited / max(self.computed, 1e-3))
        in_memory = spare_bytes() // (2 * self.resident)
        return min(loky.cpu_count() * for_each_core, in_memory, MOST_WORKERS)


def with_usage(answer: Callable[[Any], Any], job: Any) -> tuple[Any, Usage]:
    """Answer a job, and return its result with what that used."""
    before = resource.getrusage(resource.RUSAGE_SELF)
    started = monotonic()
    result = answer(job)
    after = resource.getrusage(resource.RUSAGE_SELF)
    computed = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    # On a crowded machine it is also off the core for long, but not by its own choice.
    chose_to = after.ru_nvcsw - before.ru_nvcsw > after.ru_nivcsw - before.ru_nivcsw
    waited = max(0, monotonic() - started - computed) * chose_to
    return result, Usage(computed, waited, after.ru_maxrss * RESIDENT_UNIT)
