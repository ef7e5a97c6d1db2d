"""The ways by which a site may reach its coordinator. A proxy only ever carries TLS's bytes."""

import ipaddress
import logging
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies_environment

import httpx

from fedrac.core.errors import BadInput

log = logging.getLogger("fedrac")


class Way(NamedTuple):
    """A route to the coordinator: direct, or through a proxy."""

    proxy: httpx.Proxy | None = None

    def __str__(self) -> str:
        """Describe the route, without any password."""
        return f"through the proxy {self.proxy.url}" if self.proxy else "directly"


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
