"""A site's line to its coordinator. It outlasts outages, and never retries a refusal."""

import logging
import random
import ssl
import time
from http import HTTPStatus
from typing import NamedTuple, Self

import httpx

from fedrac.backends.sites import protocol
from fedrac.backends.sites.features import known_header
from fedrac.backends.sites.invitation import Invitation, trusting
from fedrac.backends.sites.protocol import Refusal, printable
from fedrac.core.errors import BadInput, RunFailed

log = logging.getLogger("fedrac")

DEFAULT_PATIENCE = 86_400.0
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 3.0
TIMEOUT = httpx.Timeout(3 * protocol.POLL_SECONDS, connect=20)


class Reply(NamedTuple):
    headers: httpx.Headers
    body: bytes


class Link:
    def __init__(self, invitation: Invitation, patience: float = DEFAULT_PATIENCE) -> None:
        """`patience` is how many seconds an outage may last."""
        self.url, self.patience, self.session = invitation.url, patience, ""
        headers = {
            "authorization": f"Bearer {invitation.token}",
            "accept-encoding": "identity",
            "user-agent": "fedrac",
            protocol.VERSION_HEADER: protocol.VERSION,
            **known_header(),
        }
        self._http = httpx.Client(
            base_url=invitation.url,
            headers=headers,
            verify=trusting(invitation.certificate),
            timeout=TIMEOUT,
            trust_env=False,
        )

    def ask(
        self, path: str, body: bytes | None = None, most_bytes: int = protocol.MAX_JSON_BYTES
    ) -> Reply:
        """POST a body, or GET without one, until the coordinator answers."""
        pause, lost = FIRST_PAUSE, None
        while True:
            try:
                reply = self.ask_once(path, body, most_bytes)
            except ConnectionError as error:
                if lost is None:
                    lost = time.monotonic()
                    log.warning(f"No answer from {self.url} ({error}). Trying again.")
                if time.monotonic() - lost >= self.patience:
                    raise RunFailed(
                        f"No answer from {self.url} for {self.patience:g} s ({error})."
                    ) from None
                time.sleep(pause * random.uniform(0.5, 1))  # so that sites do not return as one
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                if lost is not None:
                    log.warning("The coordinator answers again.")
                return reply

    def ask_once(
        self, path: str, body: bytes | None = None, most_bytes: int = protocol.MAX_JSON_BYTES
    ) -> Reply:
        method, headers = "GET" if body is None else "POST", {protocol.SESSION_HEADER: self.session}
        try:
            with self._http.stream(method, path, content=body, headers=headers) as response:
                content = _bounded(response, most_bytes)
        except httpx.TransportError as error:
            if mismatch := _certificate_error(error):
                raise BadInput(
                    f"The server at {self.url} does not match the invitation's certificate "
                    f"({mismatch.verify_message}). Nothing was sent. Ask for a new invitation."
                ) from None
            raise ConnectionError(printable(str(error) or type(error).__name__)) from None
        if response.status_code >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise ConnectionError(printable(content.decode(errors="replace").rstrip(".")))
        if not response.is_success:
            raise Refusal(response.status_code, content.decode(errors="replace"))
        return Reply(response.headers, content)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()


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
