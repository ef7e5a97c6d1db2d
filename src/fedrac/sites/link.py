"""A site's line to its coordinator, direct or through a proxy.

It outlasts outages, and never retries a refusal. A proxy only ever carries TLS.
"""

import ipaddress
import logging
import random
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import urlsplit
from urllib.request import getproxies_environment

import httpx

from fedrac.core.errors import BadInput, RunFailed
from fedrac.sites import protocol
from fedrac.sites.invitation import Invitation, trusting
from fedrac.sites.protocol import Refusal, printable
from fedrac.store.site import last_stepped

log = logging.getLogger("fedrac")

DEFAULT_PATIENCE = 86_400.0
FIRST_PAUSE = 0.1
LONGEST_PAUSE = 3.0
LONGEST_ASKED_PAUSE = 60.0
CONNECT_SECONDS = 20
TIMEOUT = httpx.Timeout(3 * protocol.POLL_SECONDS, connect=CONNECT_SECONDS)
KEEP_ALIVE_SECONDS = 60  # so that a rollout is not followed by two more round trips
# OpenSSL's codes for a certificate that is otherwise trusted
NOT_YET_VALID = 9
EXPIRED = 10

ADVICE = {
    HTTPStatus.FORBIDDEN: "Ask for this site to be let through.",
    HTTPStatus.NOT_FOUND: "Check that it passes every path on to the coordinator.",
    HTTPStatus.PROXY_AUTHENTICATION_REQUIRED: "Give --proxy http://USER:PASSWORD@HOST:PORT.",
    413: "Raise its limit on a request's size, in nginx client_max_body_size.",
}


SECONDS_TO_SAY_GOODBYE = 2


class Way(NamedTuple):
    """A route to the coordinator: direct, or through a proxy."""

    proxy: httpx.Proxy | None = None

    def __str__(self) -> str:
        """Describe the route, without any password."""
        return f"through the proxy {self.proxy.url}" if self.proxy else "directly"


class Reply(NamedTuple):
    headers: httpx.Headers
    body: bytes


class NoAnswer(ConnectionError):
    """The coordinator was not reached. `pause` is how long something in between asks to wait."""

    def __init__(self, cause: str, pause: float = 0.0) -> None:
        super().__init__(printable(cause).rstrip("."))
        self.pause = pause


class Link:
    """A site's connection to its coordinator, which outlasts outages."""

    def __init__(
        self, invitation: Invitation, patience: float = DEFAULT_PATIENCE, proxy: str | None = None
    ) -> None:
        """Prepare to connect. An outage may last `patience` seconds, and `proxy` is --proxy's."""
        self.url = invitation.url
        self.certificate = invitation.certificate
        self.patience = patience
        self.session = ""
        self._ways = ways_to(self.url, proxy)
        self._clients = {way: _client(invitation, way) for way in self._ways}
        self._proven: Way | None = None  # the last that reached the coordinator

    @property
    def way(self) -> Way:
        return self._proven or self._ways[0]

    def ask(
        self,
        path: str,
        body: bytes | None = None,
        most_bytes: int = protocol.MAX_JSON_BYTES,
        headers: Mapping[str, str] | None = None,
    ) -> Reply:
        """POST a body, or GET without one, until the coordinator answers."""
        pause = FIRST_PAUSE
        lost = None
        causes = set()
        while True:
            try:
                reply = self._ask_each_way(path, body, most_bytes, headers)
            except NoAnswer as error:
                lost = lost or time.monotonic()
                if str(error) not in causes:
                    causes.add(str(error))
                    log.warning(f"No answer from {self.url} ({error}). Trying again.")
                if (left := lost + self.patience - time.monotonic()) <= 0:
                    raise RunFailed(
                        f"No answer from {self.url} for {self.patience:g} s ({error})."
                    ) from None
                jittered = pause * random.uniform(0.5, 1)  # so that sites do not return as one
                time.sleep(min(left, max(jittered, error.pause)))
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                if lost is not None:
                    log.warning("The coordinator answers again.")
                return reply

    def ask_once(self, path: str, body: bytes, seconds: float) -> Reply:
        return self._send(self.way, path, body, protocol.MAX_JSON_BYTES, None, seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for client in self._clients.values():
            client.close()

    def _ask_each_way(
        self, path: str, body: bytes | None, most_bytes: int, headers: Mapping[str, str] | None
    ) -> Reply:
        failures: dict[Way, NoAnswer] = {}
        for way in sorted(self._ways, key=lambda way: way != self.way):
            try:
                timeout = TIMEOUT if self._proven else CONNECT_SECONDS
                reply = self._send(way, path, body, most_bytes, headers, timeout)
            except NoAnswer as error:
                failures[way] = error
            else:
                for failed, cause in failures.items():
                    log.warning(f"No answer {failed} ({cause}). Connecting {way} instead.")
                self._proven = way
                return reply
        named = any(way.proxy for way in failures)
        causes = (f"{way}: {error}" if named else str(error) for way, error in failures.items())
        raise NoAnswer("; ".join(causes), max(error.pause for error in failures.values()))

    def _send(
        self,
        way: Way,
        path: str,
        body: bytes | None,
        most_bytes: int,
        headers: Mapping[str, str] | None,
        timeout: httpx.Timeout | float,
    ) -> Reply:
        method = "GET" if body is None else "POST"
        client = self._clients[way]
        sent = {protocol.SESSION_HEADER: self.session, **(headers or {})}
        try:
            with client.stream(method, path, content=body, headers=sent, timeout=timeout) as answer:
                return _reply_in(answer, most_bytes)
        except httpx.ProxyError as error:
            code = str(error)[:3]
            advice = ADVICE.get(int(code), "") if code.isdecimal() else ""
            raise NoAnswer(f"it answers {error}. {advice}".strip()) from None
        except httpx.TransportError as error:
            if mismatch := _certificate_error(error):
                if mismatch.verify_code in (NOT_YET_VALID, EXPIRED):
                    raise NoAnswer(_clock_advice(mismatch.verify_code)) from None
                raise self._stranger(way, mismatch) from None
            raise NoAnswer(str(error) or type(error).__name__) from None

    def _stranger(self, way: Way, mismatch: ssl.SSLCertVerificationError) -> Exception:
        """Return the error for a wrong certificate: final, unless another way is left to try."""
        cure = "Ask for a new invitation."
        if way.proxy:
            cure = "If the proxy inspects TLS, have this address exempted, or else " + cure.lower()
        is_final = len(self._ways) == 1 or not (way.proxy or (self.way.proxy and self._proven))
        return (BadInput if is_final else NoAnswer)(
            f"The server at {self.url} does not match the invitation's certificate "
            f"({mismatch.verify_message}). Nothing was sent. {cure}"
        )


def _client(invitation: Invitation, way: Way) -> httpx.Client:
    headers = {
        "authorization": f"Bearer {invitation.token}",
        "accept-encoding": "identity",
        "user-agent": "fedrac",
        protocol.VERSION_HEADER: protocol.VERSION,
    }
    return httpx.Client(
        base_url=invitation.url,
        headers=headers,
        verify=trusting(invitation.certificate),
        proxy=way.proxy,
        limits=httpx.Limits(keepalive_expiry=KEEP_ALIVE_SECONDS),
        trust_env=False,
    )


def _reply_in(answer: httpx.Response, most_bytes: int) -> Reply:
    """Return the coordinator's reply. It refuses only in plain text, with a few statuses."""
    status = answer.status_code
    if answer.is_success:
        return Reply(answer.headers, _bounded(answer, most_bytes))
    is_plain = answer.headers.get("content-type", "").startswith("text/plain")
    if is_plain and status in (*protocol.REFUSALS, protocol.CLOSING):
        words = _bounded(answer, protocol.MAX_JSON_BYTES).decode(errors="replace")
        if status in protocol.REFUSALS:
            raise Refusal(status, words)
        raise NoAnswer(words, asked_pause(answer.headers))
    who = "the server" if status == HTTPStatus.INTERNAL_SERVER_ERROR else "something in between"
    cause = f"{who} answers {status} {answer.reason_phrase}".strip()
    raise NoAnswer(f"{cause}. {ADVICE.get(status, '')}".strip(), asked_pause(answer.headers))


def asked_pause(headers: Mapping[str, str]) -> float:
    """Return the seconds that Retry-After asks for, as a number or as a date, up to a limit.

    A date is measured from the answer's own Date if it has one, as this clock may be wrong.
    """
    asked = headers.get("retry-after", "").strip()
    if asked.isdecimal():
        return min(float(asked), LONGEST_ASKED_PAUSE)
    if not (until := _http_date(asked)):
        return 0.0
    now = _http_date(headers.get("date", "")) or datetime.now(UTC)
    return min(max((until - now).total_seconds(), 0.0), LONGEST_ASKED_PAUSE)


def _http_date(text: str) -> datetime | None:
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(text)
        return date if date.tzinfo else date.replace(tzinfo=UTC)
    return None


def _clock_advice(code: int) -> str:
    clock = f"this machine's clock says {datetime.now(UTC):%Y-%m-%d}"
    if code == NOT_YET_VALID:
        return f"{clock}, which is before the coordinator's certificate was made. Set the clock"
    return (
        f"{clock}, by which the coordinator's certificate has expired. Set the clock or, if it is "
        "right, ask for an invitation with a renewed certificate"
    )


def _bounded(response: httpx.Response, most_bytes: int) -> bytes:
    content = bytearray()
    for chunk in response.iter_raw():  # raw, so that nothing is ever unpacked
        content += chunk
        if len(content) > most_bytes:
            raise RunFailed(f"The coordinator sent more than the limit of {most_bytes:,} bytes.")
    return bytes(content)


def _certificate_error(error: BaseException | None) -> ssl.SSLCertVerificationError | None:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error if isinstance(error, ssl.SSLCertVerificationError) else None


@contextmanager
def beating(link: Link, folder: Path) -> Iterator[None]:
    """Send heartbeats, which say whether the environment of the site's `folder` has stepped.

    Each call is held open until the next is due, so a process that dies is missed at once.
    """
    stopped = threading.Event()

    def beat() -> None:
        pause = 0.0
        before = last_stepped(folder)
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


def ways_to(url: str, proxy: str | None) -> list[Way]:
    """Return the ways to try, in order. `proxy` is the only one, and "" means the direct one.

    The usual variables may be there for other programs, so the direct way stays open behind them.
    """
    if proxy is not None:
        return [Way(_checked(proxy, "--proxy") if proxy else None)]
    variables = getproxies_environment()
    named = variables.get("https") or variables.get("all")
    if not named or is_exempt(url, variables.get("no", "")):
        return [Way()]
    try:
        return [Way(_checked(named, "The proxy in HTTPS_PROXY or ALL_PROXY")), Way()]
    except BadInput as error:
        log.warning(f"{error} Connecting directly.")
        return [Way()]


def is_exempt(url: str, no_proxy: str) -> bool:
    """Return whether NO_PROXY names the host of `url`, by curl's rules. No name is looked up.

    Commas or spaces separate the entries. A name covers its subdomains, an address may be a CIDR
    network, and `*` covers everything. An entry may also end in the port.
    """
    parts = urlsplit(url)
    host = (parts.hostname or "").rstrip(".")
    port = f":{parts.port or 443}"
    for entry in no_proxy.lower().replace(",", " ").split():
        if entry == "*" or _covers(entry, host) or _covers(entry.removesuffix(port), host):
            return True
    return False


def _covers(entry: str, host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        domain = entry.strip(".")
        return host == domain or host.endswith(f".{domain}")
    with suppress(ValueError):
        network = entry.replace("[", "").replace("]", "")
        return address in ipaddress.ip_network(network, strict=False)
    return False


def _checked(text: str, what: str) -> httpx.Proxy:
    text = text.strip()
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and 0 < (url.port or 1) < 2**16:
            return httpx.Proxy(url.copy_with(raw_path=b"", fragment=None))
    except (httpx.InvalidURL, ValueError):
        pass
    raise BadInput(f"{what} should have the form http://[USER:PASSWORD@]HOST:PORT.")
