"""At a site the environment may be a machine. There is one at a time, and it is always closed.

When its process is told to stop, or hangs, the main thread is stopped between two steps, and
failing that in mid-step. If it cannot be reached at all, a second thread calls `close`.
"""

import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from fedrac.core.plugins import users_traceback
from fedrac.rollouts import watchdog
from fedrac.rollouts.trajectory import BadStep
from fedrac.rollouts.watchdog import Stopped, watch

SECONDS_FOR_A_STEP = 1.0  # to end by itself
SECONDS_TO_UNWIND = 1.0
SECONDS_TO_BEGIN_CLOSING = 3.0  # those two, with room for a busy machine
LOOK_SECONDS = 0.05
STOPS = (signal.SIGTERM, signal.SIGHUP)
INTERRUPT = signal.SIGRTMIN if sys.platform == "linux" else signal.SIGUSR2

_guard: "_Guard | None" = None


def opened(make: Callable[[], Any]) -> Any:
    """Return the environment that `make` gives, under this process's guard if it has one."""
    return _guard.open(make) if _guard else make()


def guarded(work: Callable[[], None], timeout: float) -> None:
    """Close the open environment however `work` ends. Closing may take `timeout` seconds."""
    global _guard
    guard = _guard = _Guard(timeout)
    try:
        try:
            work()
        finally:
            guard.close()
    except Stopped:  # which comes once, at any moment
        guard.finish()


class _Guard:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._own_close: Callable[[], object] | None = None  # of the open environment
        self._handling = threading.RLock()  # making and closing are never interrupted
        self._is_handling = False
        self._signals, sink = os.pipe()
        os.set_blocking(sink, False)
        # The first reaches the second thread even while the main one is stuck in a library.
        signal.set_wakeup_fd(sink, warn_on_full_buffer=False)
        for stop in STOPS:
            signal.signal(stop, lambda sign, _: os.write(sink, bytes([sign])))
        signal.signal(INTERRUPT, self._interrupt)
        os.register_at_fork(after_in_child=_forget_signals)
        watchdog.put_off_exit(SECONDS_TO_BEGIN_CLOSING)
        threading.Thread(target=self._watch, daemon=True).start()

    def open(self, make: Callable[[], Any]) -> Any:
        if self._own_close:
            raise BadStep("it would need a second environment, and a site holds one at a time.")
        with self._undisturbed():
            watchdog.check_stop()
            env = make()
            self._own_close = getattr(env, "close", lambda: None)
            try:
                env.close = self._close_once  # so that it is seen, whoever calls it
            except AttributeError:  # it has slots, or is frozen
                env = _Closable(env, self._close_once)
        watchdog.check_stop()
        return env

    def close(self) -> None:
        with suppress(Exception):
            self._close_once()

    def finish(self) -> NoReturn:
        self.close()
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)

    def _close_once(self) -> None:
        with self._undisturbed():
            close = self._own_close
            self._own_close = None
            if close:
                with watch(self._timeout), _said_aloud():
                    close()

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        with self._handling:
            self._is_handling = True
            try:
                yield
            finally:
                self._is_handling = False

    def _interrupt(self, *_: object) -> None:
        if not self._is_handling:
            raise Stopped

    def _watch(self) -> None:
        while not self._is_told_to_stop():
            if watchdog.is_overdue():
                watchdog.report_hang()
                break
        watchdog.stop()
        end = time.monotonic() + SECONDS_FOR_A_STEP
        while watchdog.is_watching() and time.monotonic() < end:
            time.sleep(LOOK_SECONDS)
        with self._handling:
            is_open = self._own_close is not None
        if is_open:
            signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT)
            time.sleep(SECONDS_TO_UNWIND)
        self.finish()

    def _is_told_to_stop(self) -> bool:
        ready, _, _ = select.select([self._signals], [], [], LOOK_SECONDS)
        return bool(ready) and any(sign in STOPS for sign in os.read(self._signals, 1024))


class _Closable:
    def __init__(self, env: Any, close: Callable[[], None]) -> None:
        self._env = env
        self.close = close

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


@contextmanager
def _said_aloud() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"The environment failed to close.\n{users_traceback(error)}", file=sys.stderr)
        raise


def _forget_signals() -> None:
    """Let a process that the environment forks be ended without ending this one."""
    with suppress(ValueError):
        signal.set_wakeup_fd(-1)
        for sign in (*STOPS, INTERRUPT):
            signal.signal(sign, signal.SIG_DFL)
