"""The coordinator's answers to its sites. No body is read before its sender is known."""

import asyncio
import logging
import sys
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from fedrac.backends.sites import protocol, wire
from fedrac.backends.sites.board import Board, Seat
from fedrac.backends.sites.descriptions import decode_spaces
from fedrac.backends.sites.protocol import Malformed, Refusal
from fedrac.backends.sites.terms import encode_terms
from fedrac.federation.messages import Failure, Outcome, Task
from fedrac.federation.screening import screen

log = logging.getLogger("fedrac")


def application(board: Board) -> Starlette:
    desk = _Desk(board)
    routes = [
        Route("/terms", desk.terms),
        Route("/join", desk.join, methods=["POST"]),
        Route("/task", desk.task),
        Route("/report/{ticket}", desk.report, methods=["POST"]),
        Route("/leave", desk.leave, methods=["POST"]),
    ]
    handlers = {Refusal: desk.refuse, ClientDisconnect: desk.note_cut}
    return Starlette(routes=routes, exception_handlers=handlers)  # type: ignore[arg-type]


class _Desk:
    def __init__(self, board: Board) -> None:
        self.board = board
        self._warn_once = lru_cache(1024)(log.warning)  # a stranger can knock all day

    async def terms(self, request: Request) -> Response:
        terms = encode_terms(self.board.config, self._client(request))
        return Response(terms, media_type="application/json")

    async def join(self, request: Request) -> Response:
        client = self._client(request)
        try:
            spaces = decode_spaces(await _body(request, protocol.MAX_JSON_BYTES))
        except Malformed as error:
            raise Refusal(protocol.OTHER_SPACES, f"its spaces are refused: {error}.") from None
        session = self.board.join(self._client(request), spaces)
        joined = sum(seat.session is not None for seat in self.board.seats)
        print(f"Site {client} has joined ({joined}/{len(self.board.seats)})", file=sys.stderr)
        return Response(headers={protocol.SESSION_HEADER: session})

    async def task(self, request: Request) -> Response:
        seat = self._seat(request)
        if not (seat.task or self.board.policy):
            with suppress(TimeoutError):
                await asyncio.wait_for(seat.bell.wait(), protocol.POLL_SECONDS)
            self._seat(request, heard=False)  # it may have been revoked or replaced meanwhile
        if self.board.policy:
            return Response(self.board.policy, headers=_ticket(protocol.FINAL_TICKET))
        if seat.task and seat.ticket:
            return Response(wire.encode_task(seat.task), headers=_ticket(seat.ticket))
        return Response(status_code=HTTPStatus.NO_CONTENT)

    async def report(self, request: Request) -> Response:
        ticket = request.path_params["ticket"]
        task = self.board.task_for(self._seat(request), ticket)
        outcome = await self._screened(request, task)
        seat = self._seat(request)
        self.board.task_for(seat, ticket)  # the round may have ended during the upload
        self.board.answer(seat, outcome)
        if isinstance(outcome, Failure) and outcome.cause != wire.SITE_FAILED:
            return PlainTextResponse(f"{outcome.cause}.", protocol.LEFT_OUT)
        return Response()

    async def leave(self, request: Request) -> Response:
        self.board.leave(self._seat(request))
        return Response()

    async def refuse(self, request: Request, refusal: Refusal) -> Response:
        if (client := getattr(request.state, "client", None)) is None:
            host = request.client.host if request.client else "an unknown address"
            self._warn_once(f"A caller from {host} is refused: {refusal}")
        elif refusal.status not in (protocol.JOIN_AGAIN, protocol.REPLACED, protocol.CLOSING):
            log.warning(f"Site {client} is refused: {refusal}")
        return PlainTextResponse(str(refusal), refusal.status)

    async def note_cut(self, request: Request, _: ClientDisconnect) -> Response:
        log.warning(f"Site {request.state.client} was cut off in mid-message. It may try again.")
        return Response(status_code=HTTPStatus.BAD_REQUEST)

    async def _screened(self, request: Request, task: Task) -> Outcome:
        """Screened now, so that the site hears the verdict and only sound reports make a quorum."""
        try:
            outcome = wire.decode_outcome(await _body(request, wire.most_report_bytes(task)), task)
        except Malformed as error:
            return Failure(task.client, f"its report is refused: {error}")
        reports, failures = screen([task], [outcome], self.board.config.ppo.steps)
        return reports[0] if reports else failures[0]

    def _client(self, request: Request) -> int:
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        client = self.board.tokens.client_with(token)
        if client is None or client >= len(self.board.seats):
            raise Refusal(protocol.BAD_TOKEN, "its token is wrong or revoked.")
        request.state.client = client
        if (theirs := request.headers.get(protocol.VERSION_HEADER, "")) != protocol.VERSION:
            raise Refusal(
                protocol.OTHER_VERSION,
                f"it speaks protocol {theirs[:10]}, and the coordinator {protocol.VERSION}. "
                "Install the same fedrac on both.",
            )
        if self.board.closed:
            raise Refusal(protocol.CLOSING, "the coordinator is stopping.")
        return client

    def _seat(self, request: Request, heard: bool = True) -> Seat:
        session = request.headers.get(protocol.SESSION_HEADER, "")
        seat = self.board.seat_of(self._client(request), session)
        if heard:
            self.board.hear_from(seat)
        return seat


async def _body(request: Request, most_bytes: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most_bytes:
            raise Malformed(f"it is larger than the limit of {most_bytes:,} bytes")
    return bytes(body)


def _ticket(ticket: str) -> dict[str, str]:
    return {protocol.TICKET_HEADER: ticket}
