"""Many numbers as one integer, so that the sum of such integers holds each number's exact sum.

Each number has a lane, which is shifted to be positive, with room for every site's. The weights'
lanes are narrow. Those of moments and metrics are wide, as nothing is known of their size.
"""

import secrets
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

MOST_SITES = 255
# For each kind of lane: its bytes, the integer that stands for 1, and the one that stands for 0.
NARROW = 8
NARROW_UNIT = 2**32
NARROW_SHIFT = 2**55
WIDE = 48
WIDE_UNIT = 2**128
WIDE_SHIFT = 2**375


class Overflow(ValueError):
    pass


def packed_size(narrow: int, wide: int) -> int:
    return NARROW * narrow + WIDE * wide


def pack(narrow: np.ndarray, wide: Sequence[Fraction]) -> bytes:
    """Return one site's numbers as the bytes of one integer, or raise Overflow."""
    steps = np.rint(narrow * NARROW_UNIT)
    lanes = [round(number * WIDE_UNIT) for number in wide]
    if not (np.abs(steps) < NARROW_SHIFT).all():
        limit = NARROW_SHIFT // NARROW_UNIT
        raise Overflow(f"a weight changes by over {limit:,}, which overflows the masked sum")
    if any(abs(lane) >= WIDE_SHIFT for lane in lanes):
        raise Overflow("a moment or a metric is so large that it overflows the masked sum")
    head = (steps.astype(np.int64) + NARROW_SHIFT).astype("<u8").tobytes()
    return head + _wide_bytes(lanes, 1)


def noise() -> Fraction:
    """Return a random number so large that it hides whatever else is added to its wide lane."""
    return Fraction(WIDE_SHIFT // 2 + secrets.randbelow(WIDE_SHIFT // 2), WIDE_UNIT)


def is_noise(lane: Fraction) -> bool:
    return lane >= WIDE_SHIFT // 4 // WIDE_UNIT


def with_wide(total: bytes, wide: Sequence[Fraction], sites: int) -> bytes:
    """Return the `total` of so many `sites`' integers, with other sums in its wide lanes."""
    head = total[: len(total) - WIDE * len(wide)]
    return head + _wide_bytes([round(number * WIDE_UNIT) for number in wide], sites)


def unpack(total: bytes, narrow: int, sites: int) -> tuple[np.ndarray, list[Fraction]]:
    """Return the narrow and the wide sums in the `total` of so many `sites`' integers."""
    steps = (np.frombuffer(total, "<u8", narrow) - np.uint64(sites * NARROW_SHIFT)).view(np.int64)
    starts = range(NARROW * narrow, len(total), WIDE)
    lanes = (int.from_bytes(total[at : at + WIDE], "little") - sites * WIDE_SHIFT for at in starts)
    return steps / NARROW_UNIT, [Fraction(lane, WIDE_UNIT) for lane in lanes]


def _wide_bytes(lanes: Sequence[int], sites: int) -> bytes:
    return b"".join((lane + sites * WIDE_SHIFT).to_bytes(WIDE, "little") for lane in lanes)
