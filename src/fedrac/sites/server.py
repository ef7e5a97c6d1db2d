"""An HTTPS server on a thread of its own, beside the round loop."""

import asyncio
import socket
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uvicorn

from fedrac.core.errors import BadInput
from fedrac.sites.routes import application
from fedrac.sites.sessions import Sessions
from fedrac.sites.status import StatusFile

BACKLOG = 2048
STOP_SECONDS = 5
STATUS_SECONDS = 0.5
SITES_NOTED_A_SECOND = 1000
SECONDS_FOR_LAST_REPLIES = 0.1
KEEP_ALIVE_SECONDS = 75  # longer than a site keeps a connection, so that it is the one to close

Call = Callable[[Coroutine[Any, Any, Any]], Any]


def listen(host: str, port: int) -> socket.socket:
    """Return a socket that listens at this address, or raise an error that says why not."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()  # so "::" takes IPv4 too
        listener = socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=both
        )
    except (OSError, OverflowError, TypeError) as error:
        raise BadInput(f"Cannot listen on {host}, port {port}: {error}.") from None
    # Connections inherit this. Without it, a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Uvicorn's own waits for every connection to close, and a silent site's never does."""
        for server in self.servers:
            server.close()
        await asyncio.sleep(SECONDS_FOR_LAST_REPLIES)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.gather(*self.server_state.tasks, asyncio.sleep(0), return_exceptions=True)


@contextmanager
def serving(
    sessions: Sessions, listener: socket.socket, certificate: Path, key: Path, status: StatusFile
) -> Iterator[Call]:
    """Yield a function that runs one of the coroutines of `sessions`, and returns its result."""
    settings = uvicorn.Config(
        application(sessions),
        ssl_certfile=certificate,
        ssl_keyfile=key,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        access_log=False,
        log_config=None,
        log_level="error",
    )
    settings.load()
    server = _Server(settings)
    loop = asyncio.new_event_loop()

    def call(coroutine: Coroutine[Any, Any, Any]) -> Any:
        future = asyncio.run_coroutine_threadsafe(coroutine, loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def news() -> str:
        return status.text(sessions.sites, sessions.latest.round if sessions.latest else None)

    async def keep_status() -> None:
        while True:
            await asyncio.to_thread(status.write, news())
            await asyncio.sleep(max(STATUS_SECONDS, len(sessions.sites) / SITES_NOTED_A_SECOND))

    async def run() -> None:
        keeping = asyncio.create_task(keep_status())
        await server.serve([listener])
        keeping.cancel()

    def live() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(run())
        status.write(news())

    thread = threading.Thread(target=live, name="fedrac server", daemon=True)
    thread.start()
    try:
        yield call
    finally:
        call(sessions.close())
        server.should_exit = True
        thread.join(STOP_SECONDS)
