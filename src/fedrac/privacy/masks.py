"""Pairwise masks, as in Practical Secure Aggregation (Bonawitz and others, 2017).

Each pair of sites in a group agrees on a random mask, which one adds to its number and the other
subtracts. The masks cancel only in the sum of the whole group. A group is never summed without a
member, so no mask ever has to be recovered.
"""

from collections.abc import Iterable

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedrac.federation.outcomes import Payloads
from fedrac.privacy.groups import FEWEST

KEY = 32  # bytes
ADVERT = KEY + 1  # a public key, and whether its site has answered this task before


class Refused(Exception):
    """The sum cannot be had safely."""


class Participant:
    """A site's part in one sum: its number, and a key that masks no other."""

    def __init__(self, site: int, number: bytes) -> None:
        self.site = site
        self.number = number
        self._key = X25519PrivateKey.generate()
        self.public_key = self._key.public_key().public_bytes_raw()

    def masked(self, keys: Payloads) -> bytes:
        """Return the number under its masks, given the public key of each site in the group."""
        if keys.get(self.site) != self.public_key or len(set(keys.values())) < len(keys):
            raise Refused("the list of keys is not sound")
        if len(keys) < FEWEST:
            raise Refused(f"it is asked for a sum of under {FEWEST} sites")
        total = _read(self.number)
        size = len(self.number)
        for peer in keys.keys() - {self.site}:
            mask = self._mask(keys[peer], size)
            total += mask if self.site < peer else -mask
        return _written(total, size)

    def _mask(self, peers_key: bytes, size: int) -> int:
        try:
            secret = self._key.exchange(X25519PublicKey.from_public_bytes(peers_key))
        except ValueError:
            raise Refused("the list of keys is not sound") from None
        seed = HKDF(hashes.SHA256(), KEY, None, b"fedrac mask").derive(secret)
        stream = Cipher(algorithms.ChaCha20(seed, bytes(16)), None).encryptor()
        return _read(stream.update(bytes(size)))


def added(numbers: Iterable[bytes], size: int) -> bytes:
    """Return the sum of `numbers`, in `size` bytes. Over a whole group, it has no masks."""
    return _written(sum(map(_read, numbers)), size)


def _read(number: bytes) -> int:
    return int.from_bytes(number, "little")


def _written(number: int, size: int) -> bytes:
    return (number & ((1 << 8 * size) - 1)).to_bytes(size, "little")
