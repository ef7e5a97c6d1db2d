"""The one file that a site needs: where the coordinator is, how to know it, and a token."""

import hashlib
import re
import ssl
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import tomli_w
from pydantic import Field, ValidationError, field_validator

from fedrac.config.base import Section, explained
from fedrac.core.documents import read_toml
from fedrac.core.errors import BadInput
from fedrac.core.files import write_atomic

FORMAT_VERSION = 1
MAX_BYTES = 100_000


class Invitation(Section):
    """All that a site needs to reach its coordinator, trust it, and be let in."""

    format_version: int = FORMAT_VERSION
    url: str
    token: str = Field(repr=False)
    certificate: str = Field(repr=False)

    @field_validator("url")
    @classmethod
    def _is_https(cls, url: str) -> str:
        return checked_url(url)

    @field_validator("token", mode="before")
    @classmethod
    def _is_whole(cls, token: object) -> str:
        if not (isinstance(token, str) and re.fullmatch(r"[\w-]{43}", token.strip(), re.ASCII)):
            raise ValueError("it should be 43 letters, digits, dashes and underscores.")
        return token.strip()

    @field_validator("certificate")
    @classmethod
    def _is_pem(cls, text: str) -> str:
        pem = "".join(f"{line.strip()}\n" for line in text.splitlines() if line.strip())
        try:
            trusting(pem)
        except (ssl.SSLError, TypeError, ValueError):
            raise ValueError("it is cut short or changed.") from None
        return pem


def checked_url(url: str) -> str:
    """Return a coordinator's address without a final slash, or raise ValueError."""
    parts = urlsplit(url := url.strip().rstrip("/"))
    if not re.fullmatch(r"https://[\w.:\[\]-]+", url) or not parts.hostname or parts.port == 0:
        raise ValueError("it should have the form https://HOST:PORT.")
    return url


def trusting(certificate: str) -> ssl.SSLContext:
    """Trust this certificate and no authority. It is the identity, so any host name may hold it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # a user's own may have an issuer
    context.load_verify_locations(cadata=certificate)
    return context


def certificate_hash(certificate: str) -> str:
    """Return the name by which sites know a run that began before runs had an identity."""
    return hashlib.sha256(certificate.encode()).hexdigest()


def write_invitation(invitation: Invitation, client: int, path: Path) -> None:
    head = f"# Whoever holds this file is site {client}. Use it with: fedrac join FILE --env ENV\n"
    write_private(path, head + tomli_w.dumps(invitation.model_dump(), multiline_strings=True))


def read_invitation(path: Path) -> Invitation:
    """Return the invitation in a file, or raise BadInput."""
    cure = "Ask the coordinator for a fresh copy."
    try:
        table = read_toml(path, MAX_BYTES, FORMAT_VERSION)
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"{path} is not an invitation: it is not TOML ({error}). {cure}") from None
    try:
        return Invitation.model_validate(table)
    except ValidationError as error:
        problem = str(explained(error, Invitation)).partition("\n")[0]
        raise BadInput(f"{path} is not a sound invitation: {problem} {cure}") from None


def write_private(path: Path, text: str) -> None:
    """Write a file that no one but its owner can read, at any moment."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    write_atomic(path, text, private=True)
