"""What a kernel is written for, and where its numbers lie in memory."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

LINE = 16  # floats in a cache line, and in the widest vector
VECTORS = ("weights", "start", "decay", "correction", "mean", "square", "gradient")


class Numbers(NamedTuple):
    """The settings of a fit that can change without a compile."""

    rate: float
    proximal: float
    beta: float
    entropy_bonus: float
    max_norm: float
    clip_range: float
    max_log_ratio: float


@dataclass(frozen=True)
class Shape:
    """All that the instructions depend on."""

    widths: tuple[int, ...]
    activation: str
    fields: int  # of a sample; for `actor`, the copies
    chunk: int = 128
    objective: str | None = None  # "kl", "clip" or "critic". With none, it only passes forward
    choices: tuple[int, ...] = ()
    optimizer: str = "sgd"

    @property
    def stds(self) -> int:
        return self.widths[-1] if self.objective in ("kl", "clip") and not self.choices else 0

    @property
    def starts(self) -> list[int]:
        """Return where each layer begins in a flat vector, and then where any log_std does."""
        return list(accumulate(((i + 1) * o for i, o in pairwise(self.widths)), initial=0))

    @cached_property
    def padded(self) -> int:
        """Return the length of each of VECTORS."""
        return round_up(self.starts[-1] + self.stds, LINE)

    @property
    def stride(self) -> int:
        return self.chunk + LINE  # with a power of two, rows would evict each other

    @cached_property
    def heights(self) -> list[int]:
        """Return the rows of a chunk's samples, of each layer's units, and of its errors."""
        return [self.fields, *self.widths[1:], *self.widths[1:-1], self.widths[-1] + self.stds]

    @cached_property
    def floats(self) -> int:
        return len(VECTORS) * self.padded + sum(self.heights) * self.stride


def round_up(number: int, step: int) -> int:
    return number + -number % step
