"""Where a coordinator listens, with which certificate, and whom it has invited."""

import os
import socket
import ssl
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fedrac.config import Population
from fedrac.core.errors import BadInput
from fedrac.sites import roster as rosters
from fedrac.sites.invitation import certificate_hash, checked_url, write_private
from fedrac.sites.roster import (
    INVITES_FOLDER,
    PRIVATE_FOLDER,
    Roster,
    identity_file,
    in_the_way,
    open_identity,
)
from fedrac.sites.server import listen
from fedrac.store.folder import RunFolder

LIFETIME = timedelta(days=3650)
CLOCK_ERROR = timedelta(days=2)
NAME = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fedrac coordinator")])


LOOPBACK = "127.0.0.1"
EVERY_ADDRESS = ("0.0.0.0", "::")
SELF_MADE = f"{PRIVATE_FOLDER}/certificate.pem", f"{PRIVATE_FOLDER}/key.pem"
SHOWN_SITES = 10


def make_certificate(certificate: Path, key: Path) -> None:
    """Write a self-signed certificate and its key, as PEM."""
    secret = ec.generate_private_key(ec.SECP256R1())
    now = datetime.now(UTC)
    signed = (
        x509.CertificateBuilder()
        .subject_name(NAME)
        .issuer_name(NAME)
        .public_key(secret.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - CLOCK_ERROR)
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(secret, hashes.SHA256())
    )
    write_private(certificate, signed.public_bytes(Encoding.PEM).decode())
    pem = secret.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    write_private(key, pem.decode())


def is_self_made(certificate: Path) -> bool:
    """Return whether fedrac made the certificate in this file."""
    try:
        return x509.load_pem_x509_certificate(certificate.read_bytes()).issuer == NAME
    except (OSError, ValueError):
        return False


def checked_certificate(certificate: Path, key: Path) -> str:
    """Return the server's own certificate as PEM, without any chain or key in its file."""
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key, password="")  # never a prompt
        own = x509.load_pem_x509_certificates(certificate.read_bytes())[0]
    except (OSError, ValueError) as error:
        raise BadInput(
            f"{certificate} and {key} should be a PEM certificate and its key, "
            f"with no password ({error})."
        ) from None
    first = own.not_valid_before_utc
    last = own.not_valid_after_utc
    now = datetime.now(UTC)
    if not first <= now <= last:
        raise BadInput(
            f"{certificate} has expired, or is not valid yet: it holds from {first:%Y-%m-%d} to "
            f"{last:%Y-%m-%d}, and this machine's clock says {now:%Y-%m-%d}. Set the clock, or "
            "give a renewed one with --certificate and --key."
        )
    return own.public_bytes(Encoding.PEM).decode()


@dataclass(frozen=True)
class Endpoint:
    """Where and how to listen. What is None stays as the folder has it, or takes a default."""

    host: str | None = None
    port: int | None = None
    url: str | None = None
    certificate: Path | None = None
    key: Path | None = None

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.key is None):
            raise BadInput("Give --certificate and --key together.")
        if not 0 <= (self.port or 0) < 2**16:
            raise BadInput(f"--port is {self.port}, and the highest port is 65535.")
        try:
            checked_url(self.url or f"https://{LOOPBACK}")
        except ValueError as error:
            raise BadInput(f"--url is {self.url}: {error}") from None


def open_endpoint(
    folder: Path, endpoint: Endpoint, population: Population
) -> tuple[socket.socket, Roster, str]:
    """Listen, and invite the sites that never were.

    Returns the listening socket, the roster and the run's identity. Nothing is written until the
    port is open, and it is sure that no file of the user's is in the way.
    """
    old = _stored_roster(folder)
    files = _certificate_files(folder, endpoint, old)
    is_to_make = files == SELF_MADE and not (folder / files[1]).exists()
    certificate = "" if is_to_make else checked_certificate(folder / files[0], folder / files[1])
    sites = population.clients or 0
    issuer = old or Roster("", 0, "", certificate, *files)
    rosters.check_invitations(folder, issuer, range(len(issuer.hashes), sites))
    host = endpoint.host or (old.host if old else LOOPBACK)
    with ExitStack() as on_failure:
        listener = on_failure.enter_context(listen(host, endpoint.port or (old.port if old else 0)))
        port = listener.getsockname()[1]
        stays = old and (old.host, old.port) == (host, port)
        url = checked_url(endpoint.url or (old.url if old and stays else _url(host, port)))
        if is_to_make:
            make_certificate(folder / files[0], folder / files[1])
            certificate = checked_certificate(folder / files[0], folder / files[1])
        identity = open_identity(folder, certificate_hash(old.certificate) if old else None)
        roster = Roster(host, port, url, certificate, *files, names=population.names)
        with rosters.roster_lock(folder):
            if old:
                _inherit(folder, roster, population)
            rosters.issue_invitations(folder, roster, range(len(roster.hashes), sites))
            rosters.write_roster(folder, roster)
        on_failure.pop_all()
    return listener, roster, identity


def _stored_roster(folder: Path) -> Roster | None:
    """Return the folder's roster. If it has none, refuse files that a first `serve` would lose."""
    private = folder / PRIVATE_FOLDER
    file = rosters.roster_file(folder)
    if os.path.lexists(private) and not private.is_dir():
        raise in_the_way(private)
    if os.path.lexists(file):
        return rosters.read_roster(folder)
    if os.path.lexists(status := private / "status.json") and not identity_file(folder).exists():
        raise in_the_way(status)
    for lock in (private / ".lock", private / ".serving"):
        if lock.exists() and lock.stat().st_size:
            raise in_the_way(lock)
    return None


def _certificate_files(folder: Path, endpoint: Endpoint, old: Roster | None) -> tuple[str, str]:
    """Return the certificate's file and its key's, as the roster holds them."""
    if endpoint.certificate and endpoint.key:
        return str(endpoint.certificate.resolve()), str(endpoint.key.resolve())
    if old and (old.certificate_file, old.key_file) != SELF_MADE:
        return old.certificate_file, old.key_file
    certificate, key = (folder / name for name in SELF_MADE)
    is_replaced_by_the_user = old and certificate.exists() and key.exists()
    if not (is_replaced_by_the_user or is_self_made(certificate)):
        for file in (certificate, key):
            if os.path.lexists(file):
                raise in_the_way(file)
    return SELF_MADE


def _inherit(folder: Path, roster: Roster, population: Population) -> None:
    """Give `roster` the stored one's sites, and bring their invitations up to date."""
    old = rosters.read_roster(folder)  # anew, now that `invite` and `revoke` are locked out
    is_settled = old.has_grown or RunFolder(folder).checkpoint.exists()
    roster.hashes = old.hashes if old.has_grown else old.hashes[: population.clients or 0]
    roster.has_grown = old.has_grown
    if is_settled or not population.names:
        roster.names = old.names[: len(roster.hashes)]
    if (old.url, old.certificate) == (roster.url, roster.certificate):
        return
    what = "address" if old.certificate == roster.certificate else "certificate"
    news = f"The {what} has changed. Give each site its file in {folder / INVITES_FOLDER} again."
    if lacking := rosters.update_invitations(folder, old, roster):
        listed = ", ".join(map(str, lacking[:SHOWN_SITES]))
        if len(lacking) > SHOWN_SITES:
            listed += ", …"
        news += f" Sites {listed} have none there. Make it with: "
        news += f"{RunFolder(folder).command('invite')} ID"
    print(news, file=sys.stderr, flush=True)


def _url(host: str, port: int) -> str:
    name = socket.gethostname() if host in EVERY_ADDRESS else f"[{host}]" if ":" in host else host
    return f"https://{name}:{port}"
