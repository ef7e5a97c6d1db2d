"""How much more memory this process can have."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PAGE = resource.getpagesize()
RESERVED_ADDRESSES = 1_200_000_000  # which the threads of XLA take, if they can, and hardly touch
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def spare_bytes() -> int:
    """Within the machine's memory, a container's limit and `ulimit`, were it the only process."""
    return max(0, min(_allowances()))


def _allowances() -> Iterator[int]:
    mapped = resident = data = 0
    with suppress(OSError):
        pages = Path("/proc/self/statm").read_text().split()
        mapped, resident, data = (PAGE * int(pages[field]) for field in (0, 1, 5))
    yield PAGE * os.sysconf("SC_PHYS_PAGES") - resident
    for file in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            yield int(Path(file).read_text()) - resident
    for kind, used in ((resource.RLIMIT_AS, mapped), (resource.RLIMIT_DATA, data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield max(limit - used - RESERVED_ADDRESSES, (limit - used) // 4)
