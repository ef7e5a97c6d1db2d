"""Poisson sampling and the Gaussian mechanism, from a secret key, and the votes on scales.

Nothing bounds a moment, so scales of unknown size are found from bounded votes.

For each reading and the return, a client says how far its mean lies from the shared one, in
deviations, and by what logarithm its reach differs from the shared deviation. Both are capped, and
the shared moments move by the votes' mean. So they settle near the typical client's.
"""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fedrac.core.moments import Moments, Statistics
from fedrac.privacy.accounting import Terms
from fedrac.privacy.state import PrivacyState

# How a round's releases divide its budget. Noise goes with 1 / √share, and the shares add up to 1.
SHARES = {"actor": 0.45, "critic": 0.45, "statistics": 0.07, "kl": 0.03}

FARTHEST = 2.0  # deviations that a vote can move the mean


@dataclass(frozen=True)
class Mechanism:
    """Draws a private run's samples of clients and its noise, from the run's secret key."""

    privacy_state: PrivacyState
    terms: Terms

    def sample(self, label: str, clients: int) -> list[int]:
        chances = _uniform(self.privacy_state.key, f"sample {label}", clients)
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
            # So that no noise is ever put on two different sums, even if the privacy state is lost.
            occasion = f"noise {number} {label} {hashlib.sha256(total.tobytes()).hexdigest()}"
            noise = self.deviation(share) * ndtri(_uniform(self.privacy_state.key, occasion, size))
            return {"mean": total / self.terms.per_round + noise}

        return self.privacy_state.once(number, label, work_out)["mean"]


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


def vote(shared: Statistics, own: Statistics, span: float) -> np.ndarray:
    """Return a client's votes on the `shared` scales, from −1 to 1. `span` caps the logarithm."""
    centre, scale = _scales(shared)
    mean, spread = _joined(own)
    reach = np.hypot(spread, mean - centre)
    varies = np.append(own.observations.has_scale, own.returns.has_scale)
    at_rest = ~varies & (reach <= scale)  # it has no say in the scale
    wider = np.where(at_rest, 0, np.log(np.maximum(reach, 1e-300) / scale))
    return np.concatenate([(mean - centre) / scale / FARTHEST, wider / span]).clip(-1, 1)


def moved(shared: Statistics, votes: np.ndarray, span: float) -> Statistics:
    """Return `shared` moved by `votes`. Its counts are of votes, which tell of no client."""
    centre, scale = _scales(shared)
    shift, wider = np.split(votes.clip(-1, 1), 2)
    mean = centre + FARTHEST * shift * scale
    variance = (scale * np.exp(span * wider)).clip(1e-17, 1e17) ** 2
    count = shared.observations.count + 1
    return Statistics(
        Moments(count, mean[:-1], variance[:-1]),
        Moments(count, np.asarray(mean[-1]), np.asarray(variance[-1])),
    )


def vote_size(shared: Statistics) -> int:
    return 2 * (shared.observations.mean.size + 1)


def _scales(shared: Statistics) -> tuple[np.ndarray, np.ndarray]:
    return _joined(shared)[0], np.append(shared.observations.scale, shared.returns.scale)


def _joined(statistics: Statistics) -> tuple[np.ndarray, np.ndarray]:
    seen = statistics.observations
    earned = statistics.returns
    return np.append(seen.mean, earned.mean), np.sqrt(np.append(seen.variance, earned.variance))
