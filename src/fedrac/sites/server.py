"""The coordinator's HTTPS server, on a thread beside the round loop, and its answers to sites.

No body is read before its sender is known.
"""

import asyncio
import logging
import socket
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path
from time import monotonic
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from fedrac.core.errors import BadInput
from fedrac.core.version import __version__
from fedrac.federation.outcomes import Failure, Outcome
from fedrac.federation.server.dispatch import screen
from fedrac.federation.state import State
from fedrac.federation.tasks import Task
from fedrac.sites import protocol, wire
from fedrac.sites.descriptions import decode_spaces
from fedrac.sites.handout import encode_imitation, encode_networks
from fedrac.sites.protocol import Malformed, Refusal
from fedrac.sites.session import Session
from fedrac.sites.sessions import Sessions
from fedrac.sites.settings import encode_settings
from fedrac.sites.status import StatusFile

log = logging.getLogger("fedrac")

BACKLOG = 2048
STOP_SECONDS = 5
STATUS_SECONDS = 0.5
SITES_NOTED_A_SECOND = 1000
SECONDS_FOR_LAST_REPLIES = 0.1
KEEP_ALIVE_SECONDS = 75  # longer than a site keeps a connection, so that it is the one to close

Call = Callable[[Coroutine[Any, Any, Any]], Any]


def application(sessions: Sessions) -> Starlette:
    """Return the web application that answers the sites' requests."""
    handle = _Handlers(sessions)
    routes = [
        Route("/terms", handle.settings),
        Route("/join", handle.join, methods=["POST"]),
        Route("/task", handle.task),
        Route("/task/best", handle.best),
        Route("/report/{ticket}", handle.report, methods=["POST"]),
        Route("/alive", handle.alive, methods=["POST"]),
        Route("/alive/stepping", handle.alive, methods=["POST"]),
        Route("/away", handle.leave, methods=["POST"]),
        Route("/leave", handle.leave, methods=["POST"]),
    ]
    handlers = {Refusal: handle.refuse, ClientDisconnect: handle.note_cut}
    return Starlette(routes=routes, exception_handlers=handlers)  # type: ignore[arg-type]


class _Handlers:
    def __init__(self, sessions: Sessions) -> None:
        self.sessions = sessions
        self._warn_once = lru_cache(1024)(log.warning)  # a stranger can knock all day

    async def settings(self, request: Request) -> Response:
        client = self._client(request)
        body = encode_settings(self.sessions.config, client, self.sessions.latest is not None)
        self.sessions.sites[client].has_policy = False  # one that had finished has come again
        headers = {protocol.RUN_HEADER: self.sessions.run}
        return Response(body, headers=headers, media_type="application/json")

    async def join(self, request: Request) -> Response:
        client = self._client(request)
        try:
            spaces = decode_spaces(await _body(request, protocol.MAX_JSON_BYTES))
        except Malformed as error:
            raise Refusal(protocol.OTHER_SPACES, f"its spaces are refused: {error}.") from None
        self.sessions.admit(client, spaces)
        has_controller = protocol.CONTROLLER_HEADER in request.headers
        session = self.sessions.join(self._client(request), spaces, has_controller)
        invited = self.sessions.members.invited()
        count = f"{sum(self.sessions.sites[c].key is not None for c in invited)}/{len(invited)}"
        print(f"{self.sessions.label(client)} has joined ({count})", file=sys.stderr)
        return Response(headers={protocol.SESSION_HEADER: session})

    async def task(self, request: Request) -> Response:
        site = self._session(request)
        has_none = request.headers.get(protocol.HAS_HEADER) == protocol.HAS_NONE
        is_due = has_none and self._is_behind(request)
        for _ in range(protocol.POLL_SECONDS // protocol.BEAT_SECONDS):
            if site.jobs or self.sessions.handout or is_due:
                break
            await _hold(request, site, protocol.BEAT_SECONDS, site.wakeup)
            self._session(request, heard=False)  # it may have been revoked or replaced meanwhile
            is_due = self._is_behind(request)  # not sooner: quick rounds would flood idle sites
        return self._news_for(request, site)

    async def best(self, request: Request) -> Response:
        self._session(request)
        if not (self.sessions.handout and (state := self.sessions.handout.best)):
            return Response(status_code=HTTPStatus.NO_CONTENT)
        return Response(encode_networks(state, request.state.client), headers=_imitation(state))

    async def report(self, request: Request) -> Response:
        ticket = request.path_params["ticket"]
        site = self._session(request)
        goes_on = protocol.LEAVING_HEADER not in request.headers
        if goes_on and site.answered == ticket:  # only the answer to it was lost
            return await self.task(request)
        outcome = await self._screened(request, self.sessions.task_for(site, ticket))
        site = self._session(request)
        self.sessions.task_for(site, ticket)  # the round may have ended during the upload
        self.sessions.answer(site, outcome)
        if isinstance(outcome, Failure) and not wire.is_sites_own(outcome):
            return PlainTextResponse(f"{outcome.cause}.", protocol.LEFT_OUT)
        return await self.task(request) if goes_on else Response()

    async def alive(self, request: Request) -> Response:
        site = self._session(request, heard=False)
        self.sessions.hear_from(site, ready=False)
        if request.url.path == "/alive/stepping":
            site.stepped = monotonic()
        await _hold(request, site, self.sessions.hold)
        return Response()

    async def leave(self, request: Request) -> Response:
        self.sessions.leave(self._session(request), has_policy=request.url.path == "/leave")
        return Response()

    async def refuse(self, request: Request, refusal: Refusal) -> Response:
        if (client := getattr(request.state, "client", None)) is None:
            host = request.client.host if request.client else "an unknown address"
            self._warn_once(f"A caller from {host} is refused: {refusal}")
        elif refusal.status not in (protocol.JOIN_AGAIN, protocol.REPLACED, protocol.CLOSING):
            self._warn(client, f"is refused: {refusal}")
        return PlainTextResponse(str(refusal), refusal.status)

    async def note_cut(self, request: Request, cut: ClientDisconnect) -> Response:
        if not isinstance(cut, _HungUp):
            self._warn(request.state.client, "was cut off in mid-message. It may try again.")
        return Response(status_code=HTTPStatus.BAD_REQUEST)

    def _warn(self, client: int, news: str) -> None:
        log.warning(f"{self.sessions.label(client)} {news}")

    def _is_behind(self, request: Request) -> bool:
        if self.sessions.config.federation.compresses:  # a site then keeps what its tasks bring
            return False
        latest = self.sessions.latest
        has = request.headers.get(protocol.HAS_HEADER)
        return latest is not None and has != str(latest.round)

    def _news_for(self, request: Request, site: Session) -> Response:
        client = request.state.client
        state = self.sessions.latest
        if site.jobs:
            job = site.jobs[0]
            headers = _ticket(job.ticket) | _imitation(state)
            return Response(wire.encode_task(job.sent), headers=headers)
        if state and self._is_behind(request):
            headers = _ticket(protocol.LATEST_TICKET) | _imitation(state)
            return Response(encode_networks(state, client), headers=headers)
        if handout := self.sessions.handout:
            return Response(handout.policy(client), headers=_ticket(protocol.FINAL_TICKET))
        return Response(status_code=HTTPStatus.NO_CONTENT)

    async def _screened(self, request: Request, task: Task) -> Outcome:
        """Screened now, so that the site hears the verdict and only sound reports make a quorum."""
        config = self.sessions.config
        try:
            body = await _body(request, wire.most_report_bytes(task))
            outcome = wire.decode_outcome(body, task, config)
        except Malformed as error:
            return Failure(task.client, f"its report is refused: {error}")
        reports, failures = screen([task], [outcome], config)
        if reports and len(reports[0].returns) not in (0, config.evaluation.episodes):
            return Failure(task.client, "its report has the wrong number of returns")
        return reports[0] if reports else failures[0]

    def _client(self, request: Request) -> int:
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        client = self.sessions.members.client_with(token)
        if client is None:
            raise Refusal(protocol.BAD_TOKEN, "its token is wrong or revoked.")
        request.state.client = client
        if (theirs := request.headers.get(protocol.VERSION_HEADER, "")) != protocol.VERSION:
            raise Refusal(
                protocol.OTHER_VERSION,
                f"it speaks protocol {theirs[:10]}, and the coordinator {protocol.VERSION}. "
                f"Upgrade so that both have the same fedrac. The coordinator's is {__version__}.",
            )
        if self.sessions.closed:
            raise Refusal(protocol.CLOSING, "the coordinator is stopping.")
        return client

    def _session(self, request: Request, heard: bool = True) -> Session:
        session = request.headers.get(protocol.SESSION_HEADER, "")
        site = self.sessions.session_of(self._client(request), session)
        if heard:
            self.sessions.hear_from(site)
        return site


class _HungUp(ClientDisconnect):
    """A site has dropped a request that was being held open."""


async def _hold(
    request: Request, site: Session, seconds: float, wakeup: asyncio.Event | None = None
) -> None:
    async def hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    waits: list[asyncio.Task[object]] = [asyncio.create_task(hang_up())]
    waits += [asyncio.create_task(wakeup.wait())] if wakeup else []
    site.calls += 1
    try:
        done, _ = await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    finally:
        site.calls -= 1
        for wait in waits:
            wait.cancel()
    if waits[0] in done:
        if not site.calls and site.key == request.headers.get(protocol.SESSION_HEADER):
            site.drop()
        raise _HungUp


async def _body(request: Request, most_bytes: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most_bytes:
            raise Malformed(f"it is larger than the limit of {most_bytes:,} bytes")
    return bytes(body)


def _imitation(state: State | None) -> dict[str, str]:
    text = encode_imitation(state)
    return {protocol.IMITATION_HEADER: text} if text else {}


def _ticket(ticket: str) -> dict[str, str]:
    return {protocol.TICKET_HEADER: ticket}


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
