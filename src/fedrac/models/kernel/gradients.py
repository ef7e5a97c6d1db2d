"""The losses of `losses.Loss`, differentiated by hand."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

from fedrac.models.kernel.code import Value
from fedrac.models.kernel.shape import Shape
from fedrac.models.networks import IMPOSSIBLE


def loss_gradients(
    shape: Shape, number: Any, scores: Any, log_stds: Any, fields: Any
) -> list[Value]:
    """Return the loss's derivative by each output, and then by each log_std."""
    if shape.objective == "critic":
        return [2 * (scores[0] - fields[0])]
    advantage, old_log_prob, *rest = fields
    n = len(scores)
    by_output = list(zip(scores, rest[:n], rest[n : 2 * n], rest[2 * n :], strict=True))
    if shape.choices:
        ends = pairwise(accumulate(shape.choices, initial=0))
        parts = [_categorical(by_output[first:last]) for first, last in ends]
        slopes = [slope for _, each in parts for slope in each]
    else:
        parts = [_gaussian(*each, s) for each, s in zip(by_output, log_stds, strict=True)]
        slopes = [each[by] for by in range(2) for _, each in parts]

    log_ratio = sum(log_prob for log_prob, _ in parts) - old_log_prob
    ratio = exp(log_ratio)
    pull = (log_ratio > number["max_log_ratio"]).choose(0, ratio * advantage)
    if shape.objective == "clip":
        clipped = ratio.at_least(1 - number["clip_range"]).at_most(1 + number["clip_range"])
        pull = (ratio * advantage > clipped * advantage).choose(0, pull)
    beta = number["beta"] if shape.objective == "kl" else 0
    bonus = number["entropy_bonus"]
    return [beta * kl - pull * log_prob - bonus * entropy for log_prob, kl, entropy in slopes]


def _gaussian(mean: Any, draw: Any, old_mean: Any, old_log_std: Any, log_std: Any) -> Any:
    """Return one dimension's log probability, and the derivatives of that, the KL and the entropy.

    Each derivative is by the mean, and then by log_std.
    """
    inverse = exp(0 - log_std)
    z = (draw - mean) * inverse
    moved = (mean - old_mean) * inverse
    spread = exp(2 * (old_log_std - log_std)) + moved * moved
    log_prob = -0.5 * z * z - log_std - math.log(2 * math.pi) / 2
    return log_prob, [(z * inverse, moved * inverse, 0), (z * z - 1, 1 - spread, 1)]


def _categorical(options: Sequence[tuple[Any, ...]]) -> Any:
    """Return what `_gaussian` does, for one choice and by each option's score."""
    scores, chosen, olds, legal = zip(*options, strict=True)
    allowed = [(mask > 0).choose(x, IMPOSSIBLE) for x, mask in zip(scores, legal, strict=True)]
    top = reduce(Value.at_least, allowed)
    log_total = sum(exp(score - top) for score in allowed).log()  # type: ignore[union-attr]
    logs = [score - top - log_total for score in allowed]
    cells = [(exp(log), log, *rest) for log, *rest in zip(logs, chosen, olds, strict=True)]
    surprise = sum(p * log for p, log, _, _ in cells)
    slopes = [(drawn - p, p - old, p * (surprise - log)) for p, log, drawn, old in cells]
    return sum(drawn * log for _, log, drawn, _ in cells), slopes


def exp(x: Value) -> Value:
    """Return eˣ as 2ⁿ·eʳ. Far below zero it is 0, as tiny numbers slow some CPUs a hundredfold."""
    shifter = 1.5 * 2**23 + 127  # adding it leaves n, with float32's bias, in the lowest bits
    shifted = x.at_most(88) * math.log2(math.e) + shifter
    n = shifted - shifter
    coarse = 355 / 512  # log 2 to few bits, so that its multiples are exact
    r = x - n * coarse - n * (math.log(2) - coarse)
    series = reduce(lambda rest, k: rest * r + 1 / math.factorial(k), range(7, -1, -1), x.like(0))
    return (x < -60).choose(0, series * shifted.as_exponent())
