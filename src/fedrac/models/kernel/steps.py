"""Write the passes, the gradients of `losses.Loss` as worked out by hand, and the optimiser."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate, pairwise, product
from typing import Any

from fedrac.models.kernel.compiling import Code, Matrix, Value
from fedrac.models.kernel.shape import LINE, VECTORS, Numbers, Shape, round_up
from fedrac.models.networks import ADAM, IMPOSSIBLE


def matrix_product(
    code: Code, left: Matrix, right: Matrix, rows: int, depth: int, columns: int
) -> Iterator[tuple[tuple[Any, Any], Value]]:
    """Yield each place in left @ right, and the vector that belongs there."""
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
    """Write out += left @ right.T. Without `right`, take a row of ones."""
    for top, down in _tiles(code, rows, 3 if code.lanes == 8 else 4):
        for first, across in _tiles(code, columns, 4):
            sums = code.variables(list(product(down, across)))
            for k in code.loop(shape.chunk, code.lanes):
                factors = [left[top + i, k] for i in down]
                for j in across:
                    vector = right[first + j, k] if right else 1
                    for i in down:
                        sums[i, j] += factors[i] * vector
            for i in down:
                totals = lane_sums([sums[i, j % len(across)] for j in range(4)])
                out.at((top + i, first)).add(totals.pick(across))


def _tiles(code: Code, total: int, size: int) -> Iterator[tuple[Any, range]]:
    """Yield where each tile begins, and its indices: a loop of full tiles, and then the rest."""
    filled = total - total % size
    rest = total % size
    yield from ((first, range(size)) for first in (code.loop(filled, size) if filled else ()))
    if rest:
        yield filled, range(rest)


def lane_sums(vectors: Sequence[Value]) -> Value:
    """Return four lanes, which are the sums of the four `vectors`.

    Neighbours are added first, as a CPU moves numbers fastest within a group of four lanes.
    """
    lanes = vectors[0].value.type.count
    even = [first + lane for first in range(0, lanes, 4) for lane in (0, 2, lanes, lanes + 2)]
    odd = [lane + 1 for lane in even]

    def neighbours_added(one: Value, other: Value) -> Value:
        return one.pick(even, other) + one.pick(odd, other)

    total = neighbours_added(neighbours_added(*vectors[:2]), neighbours_added(*vectors[2:]))
    groups = [total.pick(range(first, first + 4)) for first in range(0, lanes, 4)]
    while len(groups) > 1:
        groups = [one + other for one, other in zip(groups[::2], groups[1::2], strict=True)]
    return groups[0]


def write_kernel(code: Code, shape: Shape) -> None:
    """Write the code that fits a network to minibatches, or only passes them forward."""
    memory, table, rows, numbers, steps, width = code.arguments
    vectors = {name: memory.at(i * shape.padded) for i, name in enumerate(VECTORS)}
    tops = accumulate(shape.heights[:-1], initial=0)
    first = len(VECTORS) * shape.padded
    blocks = [memory.at(first + top * shape.stride, shape.stride) for top in tops]
    units = blocks[: len(shape.widths)]
    errors = blocks[len(shape.widths) :]
    decays = code.variables([0, 1], 1)  # Adam's two, each to the power of the step
    number = {name: numbers.spread(i) for i, name in enumerate(Numbers._fields) if shape.objective}

    for step in code.loop(steps):
        for offset in code.loop(width, shape.chunk):
            for column in code.loop(shape.chunk):
                sample = table.at(rows.integer(step * width + offset + column) * shape.fields)
                for field in (
                    range(shape.fields) if shape.fields <= LINE else code.loop(shape.fields)
                ):
                    units[0].at((field, column)).copy(sample.at(field))
            _write_forward(code, shape, vectors["weights"], units)
            if shape.objective:
                _write_backward(code, shape, vectors, number, units, errors)
                continue
            for column in code.loop(shape.chunk, code.lanes):  # into the place of the numbers
                for i in range(shape.widths[-1]):
                    numbers[i * width + offset + column] = units[-1][i, column]
        if shape.objective:
            _write_step(code, shape, vectors, number, decays)


def _write_forward(code: Code, shape: Shape, weights: Matrix, units: Any) -> None:
    for depth, (inputs, outputs) in enumerate(pairwise(shape.widths)):
        layer = weights.at(shape.starts[depth], inputs)
        biases = layer.at((outputs, 0))
        for place, unit in matrix_product(code, layer, units[depth], outputs, inputs, shape.chunk):
            units[depth + 1][place] = _activated(shape, depth, unit + biases.spread(place[0]))


def write_actor(code: Code, shape: Shape) -> None:
    """Write the forward pass for a few samples. The vectors run along a layer's units."""
    wide = [round_up(width, LINE) for width in shape.widths]
    matrix = code.arguments[0].at(0, wide[0])
    units = code.arguments[1].at(0, sum(wide))
    for copy in code.loop(shape.fields):
        for i in code.loop(wide[0], code.lanes):
            scale, floor, ceiling = (matrix[row, i] for row in range(3))
            units[copy, i] = (units[copy, i] / scale).at_least(floor).at_most(ceiling)
    for depth, (above, inputs) in enumerate(
        zip([2, *shape.widths], shape.widths[:-1], strict=False)
    ):
        matrix = matrix.at((above + 1, 0), wide[depth + 1])
        after = units.at(wide[depth])
        for place, unit in matrix_product(
            code, units, matrix, shape.fields, inputs, wide[depth + 1]
        ):
            after[place] = _activated(shape, depth, unit + matrix[inputs, place[1]])
        units = after


def _activated(shape: Shape, depth: int, unit: Value) -> Value:
    if depth == len(shape.widths) - 2:
        return unit
    return unit.at_least(0) if shape.activation == "relu" else 1 - 2 / (exp(2 * unit) + 1)


def _write_backward(
    code: Code, shape: Shape, vectors: Any, number: Any, units: Any, errors: Any
) -> None:
    """Add one chunk's part of the gradient."""
    starts = shape.starts
    is_relu = shape.activation == "relu"
    log_stds = [vectors["weights"].spread(starts[-1] + i) for i in range(shape.stds)]
    for column in code.loop(shape.chunk, code.lanes):
        share, *fields = (units[0][i, column] for i in range(shape.widths[0], shape.fields))
        scores = [units[-1][i, column] for i in range(shape.widths[-1])]
        for i, derivative in enumerate(loss_gradients(shape, number, scores, log_stds, fields)):
            errors[-1][i, column] = share * derivative

    for depth, (inputs, outputs) in reversed(list(enumerate(pairwise(shape.widths)))):
        gradient = vectors["gradient"].at(starts[depth], inputs)
        error = errors[depth]
        add_inner_products(code, shape, gradient, error, outputs, units[depth], inputs)
        biases = outputs + shape.stds * (error is errors[-1])  # log_std follows the last biases
        add_inner_products(code, shape, gradient.at((outputs, 0), 1), error, biases, None, 1)
        back = vectors["weights"].at(starts[depth], inputs).transposed()
        for place, derivative in (
            matrix_product(code, back, error, inputs, outputs, shape.chunk) if depth else ()
        ):
            unit = units[depth][place]
            errors[depth - 1][place] = (
                (unit > 0).choose(derivative, 0) if is_relu else derivative * (1 - unit * unit)
            )


def _write_step(code: Code, shape: Shape, vectors: Any, number: Any, decays: Any) -> None:
    """Write the step of `descent.descend`. It leaves the gradient at zero."""
    weights, start, decay, correction, mean, square, gradient = vectors.values()
    norm = code.variables(["squared"])
    for i in code.loop(shape.padded, code.lanes):
        derivative = (
            gradient[i] + decay[i] * weights[i] + number["proximal"] * (weights[i] - start[i])
        )
        gradient[i] = derivative
        norm["squared"] += derivative * derivative
    total = lane_sums([norm["squared"]] * 4).pick([0] * code.lanes)
    shrink = (number["max_norm"] / total.sqrt()).at_most(1)
    decays[0], decays[1] = decays[0] * ADAM["b1"], decays[1] * ADAM["b2"]
    unbias = 1 / (1 - decays[0]), 1 / (1 - decays[1])
    for i in code.loop(shape.padded, code.lanes):
        direction = shrink * gradient[i]
        if shape.optimizer == "adam":
            mean[i] = ADAM["b1"] * mean[i] + (1 - ADAM["b1"]) * direction
            square[i] = ADAM["b2"] * square[i] + (1 - ADAM["b2"]) * direction * direction
            direction = mean[i] * unbias[0] / ((square[i] * unbias[1]).sqrt() + ADAM["eps"])
        weights[i] -= number["rate"] * (direction + correction[i])
        gradient[i] = direction.like(0)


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
        gradients = [derivative for _, each in parts for derivative in each]
    else:
        parts = [_gaussian(*each, s) for each, s in zip(by_output, log_stds, strict=True)]
        gradients = [each[by] for by in range(2) for _, each in parts]

    log_ratio = sum(log_prob for log_prob, _ in parts) - old_log_prob
    ratio = exp(log_ratio)
    pull = (log_ratio > number["max_log_ratio"]).choose(0, ratio * advantage)
    if shape.objective == "clip":
        clipped = ratio.at_least(1 - number["clip_range"]).at_most(1 + number["clip_range"])
        pull = (ratio * advantage > clipped * advantage).choose(0, pull)
    beta = number["beta"] if shape.objective == "kl" else 0
    bonus = number["entropy_bonus"]
    return [beta * kl - pull * log_prob - bonus * entropy for log_prob, kl, entropy in gradients]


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
    gradients = [(drawn - p, p - old, p * (surprise - log)) for p, log, drawn, old in cells]
    return sum(drawn * log for _, log, drawn, _ in cells), gradients


def exp(x: Value) -> Value:
    """Return eˣ as 2ⁿ·eʳ. Far below zero it is 0, as tiny numbers slow some CPUs a hundredfold."""
    shifter = 1.5 * 2**23 + 127  # adding it leaves n, with float32's bias, in the lowest bits
    shifted = x.at_most(88) * math.log2(math.e) + shifter
    n = shifted - shifter
    coarse = 355 / 512  # log 2 to few bits, so that its multiples are exact
    r = x - n * coarse - n * (math.log(2) - coarse)
    series = reduce(lambda rest, k: rest * r + 1 / math.factorial(k), range(7, -1, -1), x.like(0))
    return (x < -60).choose(0, series * shifted.as_exponent())
