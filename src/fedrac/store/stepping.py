"""How the process that holds a site's environment shows its command that it is stepping."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from fedrac.rollouts.watchdog import steps_seen
from fedrac.store.site import WORKER_LOCK

SECONDS_BETWEEN_LOOKS = 0.2


def show_steps(folder: Path) -> None:
    """From now on, touch the worker's lock in `folder` whenever this process has stepped."""

    def follow() -> None:
        shown = steps_seen()
        while True:
            time.sleep(SECONDS_BETWEEN_LOOKS)
            if steps_seen() != shown:
                shown = steps_seen()
                with suppress(OSError):  # the folder may have been moved
                    os.utime(folder / WORKER_LOCK)

    folder = folder.absolute()  # an environment may change the working directory
    threading.Thread(target=follow, daemon=True).start()


def last_stepped(folder: Path) -> int | None:
    """Return a time stamp that changes for as long as the site's environment steps."""
    try:
        return (folder / WORKER_LOCK).stat().st_mtime_ns
    except OSError:
        return None
