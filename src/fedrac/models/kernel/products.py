"""Matrix products, a tile of sums at a time, which stays in the CPU's registers."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from fedrac.models.kernel.code import Code, Matrix, Value
from fedrac.models.kernel.shape import Shape


def matrix_product(
    code: Code, left: Matrix, right: Matrix, rows: int, depth: int, columns: int
) -> Iterator[tuple[tuple[Any, Any], Value]]:
    """Each place in left @ right, and the vector that belongs there."""
    for column, span in _tiles(code, columns, (2 if code.lanes == 8 else 4) * code.lanes):
        for top, down in _tiles(code, rows, 6):
            sums = code.variables(cells := list(product(down, across := span[:: code.lanes])))
            for k in code.loop(depth):
                vectors = {j: right[k, column + j] for j in across}
                for i in down:
                    factor = left.spread((top + i, k))
                    for j in across:
                        sums[i, j] += factor * vectors[j]
            yield from (((top + i, column + j), sums[i, j]) for i, j in cells)


def add_inner_products(
    code: Code, shape: Shape, out: Any, left: Any, rows: int, right: Any, columns: int
) -> None:
    """out += left @ right.T. With no `right`, it is a row of ones."""
    for top, down in _tiles(code, rows, 3 if code.lanes == 8 else 4):
        for first, across in _tiles(code, columns, 4):
            sums = code.variables(list(product(down, across)))
            for k in code.loop(shape.chunk, code.lanes):
                factors = [left[top + i, k] for i in down]
                for j in across:
                    vector = right[first + j, k] if right else 1
                    for i in down:
                        sums[i, j] += factors[i] * vector
            totals = lane_sums([sums[i, j % len(across)] for i in down for j in range(4)])
            for i in down:
                which, lane = divmod(4 * i, code.lanes)
                out.at((top + i, first)).add(totals[which].pick([lane + j for j in across]))


def _tiles(code: Code, total: int, size: int) -> Iterator[tuple[Any, range]]:
    """Where each tile begins, and its own indices: a loop of whole tiles, and then the rest."""
    whole, rest = total - total % size, total % size
    yield from ((first, range(size)) for first in (code.loop(whole, size) if whole else ()))
    yield from [(whole, range(rest))] * bool(rest)


def lane_sums(vectors: list[Value]) -> list[Value]:
    """Vectors whose lanes, in order, are the sums of `vectors`."""
    lanes = vectors[0].value.type.count
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        even, odd = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        vectors = [a.pick(even, b) + a.pick(odd, b) for a, b in pairs]
    return vectors
