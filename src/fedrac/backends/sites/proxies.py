"""The ways by which a site may reach its coordinator. A proxy only ever carries TLS's bytes."""

import logging
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import httpx

from fedrac.core.errors import BadInput

log = logging.getLogger("fedrac")


class Way(NamedTuple):
    proxy: httpx.Proxy | None = None

    def __str__(self) -> str:
        """It never shows a password."""
        return f"through the proxy {self.proxy.url}" if self.proxy else "directly"


def ways_to(url: str, proxy: str | None) -> list[Way]:
    """In the order to try them. `proxy` is the one way, and "" means the direct one.

    The usual variables may be there for other programs, so the direct way stays open behind them.
    """
    if proxy is not None:
        return [Way(_checked(proxy, "--proxy") if proxy else None)]
    variables = getproxies_environment()
    named = variables.get("https") or variables.get("all")
    if not named or proxy_bypass_environment(urlsplit(url).netloc, variables):
        return [Way()]
    try:
        return [Way(_checked(named, "The proxy in HTTPS_PROXY or ALL_PROXY")), Way()]
    except BadInput as error:
        log.warning(f"{error} Connecting directly.")
        return [Way()]


def _checked(text: str, what: str) -> httpx.Proxy:
    text = text.strip()
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and 0 < (url.port or 1) < 2**16:
            return httpx.Proxy(url.copy_with(raw_path=b"", fragment=None))
    except (httpx.InvalidURL, ValueError):
        pass
    raise BadInput(f"{what} should have the form http://[USER:PASSWORD@]HOST:PORT.")
