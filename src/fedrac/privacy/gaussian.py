"""Poisson sampling and the Gaussian mechanism, drawn from a secret key."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fedrac.privacy.accounting import Terms
from fedrac.privacy.state import PrivacyState

# How a round's releases divide its budget. Noise goes with 1 / √share, and the shares add up to 1.
SHARES = {"actor": 0.45, "critic": 0.45, "statistics": 0.07, "kl": 0.03}


@dataclass(frozen=True)
class Mechanism:
    """Draws a private run's samples of clients and its noise, from the run's secret key."""

    ledger: PrivacyState
    terms: Terms

    def sample(self, label: str, clients: int) -> list[int]:
        chances = _uniform(self.ledger.key, f"sample {label}", clients)
        return list(map(int, np.flatnonzero(chances < self.terms.rate)))

    def deviation(self, share: float) -> float:
        """Return the noise's deviation on each number of a mean of vectors clipped to length 1."""
        return self.terms.multiplier / math.sqrt(share) / self.terms.per_round

    def mean(
        self, number: int, label: str, vectors: Iterable[np.ndarray], size: int, share: float
    ) -> np.ndarray:
        """Return the noisy sum of `vectors`, each clipped to length 1, per expected client."""
        from scipy.special import ndtri

        def work_out() -> dict[str, np.ndarray]:
            total = clipped_sum(vectors, size)
            # So that no noise is ever put on two different sums, even if the ledger is lost.
            occasion = f"noise {number} {label} {hashlib.sha256(total.tobytes()).hexdigest()}"
            noise = self.deviation(share) * ndtri(_uniform(self.ledger.key, occasion, size))
            return {"mean": total / self.terms.per_round + noise}

        return self.ledger.once(number, label, work_out)["mean"]


def clipped_sum(vectors: Iterable[np.ndarray], size: int) -> np.ndarray:
    """Return the sum of `vectors`, each clipped to length 1, but for any that is not finite."""
    total = np.zeros(size)
    for vector in vectors:
        length = np.linalg.norm(vector := np.asarray(vector, np.float64))
        total += vector / max(1.0, length) if np.isfinite(length) else 0
    return total


def _uniform(key: bytes, occasion: str, size: int) -> np.ndarray:
    """Strictly between 0 and 1. NumPy's generators can be predicted from their output."""
    words = np.frombuffer(hashlib.shake_256(key + occasion.encode()).digest(8 * size), "<u8")
    return ((words >> np.uint64(12)) + 0.5) / 2**52
