"""Let the coordinator know that a site lives, also while a long rollout keeps it from asking."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedrac.backends.sites import protocol
from fedrac.backends.sites.link import FIRST_PAUSE, LONGEST_PAUSE, Link
from fedrac.backends.sites.protocol import Refusal
from fedrac.core.errors import BadInput
from fedrac.store.stepping import last_stepped

SECONDS_TO_SAY_GOODBYE = 2


@contextmanager
def beating(link: Link, folder: Path) -> Iterator[None]:
    """Send heartbeats, which say whether the environment of the site's `folder` has stepped.

    Each call is held open until the next is due, so a process that dies is missed at once.
    """
    stopped = threading.Event()

    def beat() -> None:
        pause, before = 0.0, last_stepped(folder)
        while not stopped.wait(pause):
            stepped = last_stepped(folder)
            path = "/alive" if stepped == before else "/alive/stepping"
            before = stepped
            try:
                link.ask_once(path, b"", protocol.POLL_SECONDS + protocol.BEAT_SECONDS)
            except Refusal:  # which the site's own next request meets too
                return
            except Exception:
                pause = min(max(2 * pause, FIRST_PAUSE), LONGEST_PAUSE)
            else:
                pause = 0.0  # a death between two calls would be missed

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def say_goodbye(link: Link, path: str) -> None:
    with suppress(ConnectionError, Refusal, BadInput):  # the last site to leave may find it gone
        link.ask_once(path, b"", SECONDS_TO_SAY_GOODBYE)
