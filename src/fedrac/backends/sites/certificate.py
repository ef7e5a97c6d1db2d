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


def make_certificate(certificate: Path, key: Path) -> None:
    secret = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fedrac coordinator")])
    now = datetime.now(UTC)
    signed = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(secret.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - CLOCK_ERROR)
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(secret, hashes.SHA256())
    )
    write_private(
        key, secret.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
    )
    write_private(certificate, signed.public_bytes(Encoding.PEM).decode())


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
    if not own.not_valid_before_utc <= datetime.now(UTC) <= own.not_valid_after_utc:
        raise BadInput(f"{certificate} has expired, or is not valid yet. Sites would refuse it.")
    return own.public_bytes(Encoding.PEM).decode()
