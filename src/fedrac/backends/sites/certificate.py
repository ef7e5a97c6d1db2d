"""Make the coordinator's certificate, or check the user's."""

import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fedrac.backends.sites.invitation import write_private
from fedrac.core.errors import BadInput

LIFETIME = timedelta(days=3650)
CLOCK_ERROR = timedelta(days=2)
NAME = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fedrac coordinator")])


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
    """Whether fedrac made the certificate in this file."""
    try:
        return x509.load_pem_x509_certificate(certificate.read_bytes()).issuer == NAME
    except (OSError, ValueError):
        return False


def checked_certificate(certificate: Path, key: Path) -> str:
    """The server's own certificate as PEM, without any chain or key that shares its file."""
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key, password="")  # never a prompt
        own = x509.load_pem_x509_certificates(certificate.read_bytes())[0]
    except (OSError, ValueError) as error:
        raise BadInput(
            f"{certificate} and {key} should be a PEM certificate and its key, "
            f"with no password ({error})."
        ) from None
    first, last, now = own.not_valid_before_utc, own.not_valid_after_utc, datetime.now(UTC)
    if not first <= now <= last:
        raise BadInput(
            f"{certificate} has expired, or is not valid yet: it holds from {first:%Y-%m-%d} to "
            f"{last:%Y-%m-%d}, and this machine's clock says {now:%Y-%m-%d}. Set the clock, or "
            "give a renewed one with --certificate and --key."
        )
    return own.public_bytes(Encoding.PEM).decode()
