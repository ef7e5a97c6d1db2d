"""Practical Secure Aggregation (Bonawitz and others, 2017), with its double masking.

Each site adds to its number a mask of its own, and one for every peer that the peer subtracts. It
shares the seeds of both kinds. For a site whose number came, the others then reveal the first
seed; for one that dropped, the second. Never both, so a late number stays masked.
"""

import hashlib
import secrets
from collections.abc import Callable, Collection, Mapping
from typing import Literal

from Crypto.Protocol.SecretSharing import Shamir
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedrac.federation.messages import Parcels

FEWEST = 3  # of two, each would learn the other's from the sum
SEED, KEY = 16, 32  # bytes
ADVERT = 3 * KEY  # the keys for sealing and for masking, and a hash of the own mask's seed
SEALED = 2 * SEED + 16

Ask = Callable[[Literal["share", "mask", "unmask"], dict[int, Parcels]], dict[int, Parcels]]


class Refused(Exception):
    """The sum cannot be had safely."""


def threshold(sites: int) -> int:
    """Over half, so that no two groups can be told different stories and both be enough."""
    return max(FEWEST, sites // 2 + 1)


class Participant:
    """A site's part in one sum. Its keys are new, and each step can be taken only once."""

    def __init__(self, site: int, number: bytes) -> None:
        self.site, self._number = site, number
        self._own_seed, self._pair_seed = secrets.token_bytes(SEED), secrets.token_bytes(SEED)
        self._sealing, self._masking = X25519PrivateKey.generate(), _private_key(self._pair_seed)
        self.advert = _public(self._sealing) + _public(self._masking) + _hash(self._own_seed)
        self._roster: Parcels = {}
        self._seals: dict[int, ChaCha20Poly1305] = {}
        self._shares: Parcels = {}  # of each peer's two seeds
        self._next = "share"

    def share(self, roster: Parcels) -> Parcels:
        """From every site's advert, to the shares of this one's seeds, sealed for each peer."""
        self._take("share", then="mask", sites=roster, of=len(roster))
        if roster[self.site] != self.advert or len(set(roster.values())) < len(roster):
            raise Refused("the list of keys is not sound")
        self._roster, needed = dict(sorted(roster.items())), threshold(len(roster))
        own, pair = (
            Shamir.split(needed, len(roster), s) for s in (self._own_seed, self._pair_seed)
        )
        shares = {site: a[1] + b[1] for site, a, b in zip(self._roster, own, pair, strict=True)}
        self._shares[self.site] = shares.pop(self.site)
        for peer in shares:
            self._seals[peer] = ChaCha20Poly1305(_agreed(self._sealing, roster[peer][:KEY]))
        return {p: self._seals[p].encrypt(_nonce(self.site), s, None) for p, s in shares.items()}

    def mask(self, sealed: Parcels) -> Parcels:
        """From the shares that peers sent, to this site's masked number."""
        self._take("mask", then="unmask", sites={*sealed, self.site}, of=len(self._roster))
        size = len(self._number)
        masked = _read(self._number) + _mask(self._own_seed, size)
        for peer, parcel in sealed.items():
            self._shares[peer] = self._seals[peer].decrypt(_nonce(peer), parcel, None)
            masked += _pair_mask(self._masking, self.site, peer, self._roster, size)
        return {self.site: _written(masked, size)}

    def unmask(self, counted: Collection[int]) -> Parcels:
        """From the sites whose numbers came, to one kind of share for each peer."""
        self._take("unmask", then="", sites=counted, of=len(self._roster))
        if not set(counted) <= self._shares.keys():
            raise Refused("the sum would count a site that shared nothing")
        return {p: both[:SEED] if p in counted else both[SEED:] for p, both in self._shares.items()}

    def _take(self, step: str, then: str, sites: Collection[int], of: int) -> None:
        expected, self._next = self._next, ""
        if step != expected:
            raise Refused(f"it is asked to {step} out of turn")
        if self.site not in sites or len(sites) < threshold(of):
            raise Refused(
                f"it is asked for a sum of under {threshold(of)} sites, or without itself"
            )
        self._next = then


def secure_sum(ask: Ask, adverts: Parcels, size: int, quorum: int) -> tuple[list[int], bytes]:
    """The coordinator's part: the sites that are counted, and the sum of their numbers.

    `ask` takes parcels for each site to the answers that came. A misshapen one counts as none.
    """
    roster = {site: advert for site, advert in sorted(adverts.items()) if len(advert) == ADVERT}
    needed = threshold(len(roster))
    _require(roster, max(needed, quorum), "their keys")

    answers = ask("share", dict.fromkeys(roster, roster))
    sealed = {s: a for s, a in answers.items() if _holds(a, roster.keys() - {s}, SEALED)}
    _require(sealed, max(needed, quorum), "their shares")

    answers = ask("mask", {s: {p: sealed[p][s] for p in sealed if p != s} for s in sealed})
    masked = {s: _read(a[s]) for s, a in answers.items() if _holds(a, {s}, size)}
    _require(masked, max(needed, quorum), "their masked numbers")

    answers = ask("unmask", dict.fromkeys(masked, dict.fromkeys(masked, b"")))
    shares = {s: a for s, a in answers.items() if _holds(a, sealed, SEED)}
    _require(shares, needed, "the shares that take the masks off")

    places = {site: place for place, site in enumerate(roster, start=1)}
    total = sum(masked.values())
    for site in sealed:
        seed = Shamir.combine([(places[s], shares[s][site]) for s in list(shares)[:needed]])
        if site in masked and _hash(seed) == roster[site][2 * KEY :]:
            total -= _mask(seed, size)
        elif site not in masked and _public(key := _private_key(seed)) == roster[site][KEY:-KEY]:
            total += sum(_pair_mask(key, site, peer, roster, size) for peer in masked)
        else:  # wrong shares give a wrong seed, and no error
            raise Refused(f"the shares of site {site}'s mask do not fit together")
    return sorted(masked), _written(total, size)


def _require(sites: Collection[int], needed: int, what: str) -> None:
    if len(sites) < needed:
        raise Refused(f"{len(sites)} sites sent {what}, and it takes {needed}")


def _holds(parcels: Mapping[int, bytes], sites: Collection[int], size: int) -> bool:
    return parcels.keys() == set(sites) and all(len(each) == size for each in parcels.values())


def _pair_mask(key: X25519PrivateKey, site: int, peer: int, roster: Parcels, size: int) -> int:
    mask = _mask(_agreed(key, roster[peer][KEY:-KEY]), size)
    return mask if site < peer else -mask


def _mask(seed: bytes, size: int) -> int:
    stream = Cipher(algorithms.ChaCha20(_derived(seed, b"mask"), bytes(16)), None).encryptor()
    return _read(stream.update(bytes(size)))


def _private_key(seed: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derived(seed, b"key"))


def _agreed(key: X25519PrivateKey, public: bytes) -> bytes:
    return _derived(key.exchange(X25519PublicKey.from_public_bytes(public)), b"agreed")


def _derived(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(hashes.SHA256(), KEY, None, b"fedrac " + purpose).derive(secret)


def _public(key: X25519PrivateKey) -> bytes:
    return key.public_key().public_bytes_raw()


def _hash(seed: bytes) -> bytes:
    return hashlib.sha256(seed).digest()


def _nonce(sender: int) -> bytes:
    """A pair's key seals one message each way."""
    return sender.to_bytes(12, "little")


def _read(number: bytes) -> int:
    return int.from_bytes(number, "little")


def _written(number: int, size: int) -> bytes:
    return (number & ((1 << 8 * size) - 1)).to_bytes(size, "little")
