"""Find scales of unknown size from bounded votes, as nothing bounds a moment itself.

For each reading and the return, a client says how far its mean lies from the shared one, in
deviations, and by what logarithm its reach differs from the shared deviation. Both are capped, and
the shared moments move by the votes' mean. So they settle near the typical client's.
"""

import numpy as np

from fedrac.core.moments import Moments, Statistics

FARTHEST = 2.0  # deviations that a vote can move the mean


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
