"""Certificates as an authority would issue them: signed by another key."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedrac.sites.backend import Endpoint


def issued_certificate(folder, days, first_day=-9):
    """Return an endpoint whose one file has a key and a certificate that holds for `days` more."""
    authority, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer, subject = (x509.Name.from_rfc4514_string(f"CN={name}") for name in ("authority", "own"))
    now = datetime.now(UTC)
    dates = now + timedelta(days=first_day), now + timedelta(days=days)
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), 1, *dates)
    pem = serialization.Encoding.PEM
    (path := folder / f"{days}.pem").write_bytes(
        builder.sign(authority, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return Endpoint(certificate=path, key=path)
