"""A small perceptron's epochs and passes, as kernels for this very CPU.

XLA runs a gradient step as dozens of operations, each a pass over memory, and NumPy takes a dozen
calls to choose one action. Here either is its matrix products and little else. The code is written
for the network's shape and compiled by llvmlite, so a user needs no compiler.

A sample is a column, as in `networks.forward`, and a minibatch passes in chunks of columns.
Functions that take `code` compute nothing: they write the instructions that will.
"""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial, partialmethod, reduce
from itertools import accumulate, pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from fedrac.core.files import cached_bytes
from fedrac.models.networks import Layers, Layout

LINE = 16  # floats in a cache line, and in the widest vector
SOURCE = Path(__file__).read_bytes()  # as it is on import, for the cache's key

ADAM: dict[str, Any] = {"b1": 0.9, "b2": 0.999, "eps": 1e-5}
IMPOSSIBLE = -1e9  # an illegal option's score: finite, so that 0 · log 0 is 0
VECTORS = ("weights", "start", "decay", "correction", "mean", "square", "gradient")


class Numbers(NamedTuple):
    rate: float
    proximal: float
    beta: float
    entropy_bonus: float
    max_norm: float
    clip_range: float
    max_log_ratio: float


def fit(
    shape: "Shape", table: np.ndarray, batches: np.ndarray, numbers: Numbers, *vectors: Any
) -> np.ndarray:
    """The weights after a step on each row of `batches`, which names rows of `table`.

    Args:
        shape: Of the network, its loss and its optimiser.
        table: A sample a row: its observation, its share of a minibatch's mean, and then a
            critic's target, or an actor's advantage, old log probability and three blocks with a
            column for each output. Those are a Gaussian's draws, old means and old log_stds, or
            else which options were chosen, their old probabilities, and which were legal.
            The last row has no share, and fills a minibatch's last chunk.
        batches: [steps, samples]
        numbers: Those that may change without a compile.
        vectors: The starting weights, each one's decay, and what joins each step's direction.
    """
    if spare := -batches.shape[1] % shape.chunk:
        batches = np.pad(batches, [(0, 0), (0, spare)], constant_values=len(table) - 1)
    memory, (start, decay, correction) = _aligned(shape.floats), vectors
    flat = memory[: len(VECTORS) * shape.padded].reshape(len(VECTORS), -1)
    flat[:] = 0
    weights = flat[:, : len(start)]
    weights[:2], weights[2], weights[3] = start, decay, correction
    rows = np.ascontiguousarray(batches, np.int32)
    _bound(_write_kernel, shape, memory, table, rows, np.array(numbers, np.float32))()
    return weights[0].copy()


def outputs(layout: Layout, weights: np.ndarray, observations: np.ndarray) -> np.ndarray:
    """`layout.unpack(weights)(observations)`."""
    shape, count = Shape(layout.widths, layout.activation, layout.widths[0]), len(observations)
    rows = np.minimum(np.arange(_round_up(count, shape.chunk), dtype=np.int32), count - 1)
    memory, results = _aligned(shape.floats), np.empty((layout.widths[-1], len(rows)), np.float32)
    memory[: layout.size] = weights
    table = np.ascontiguousarray(observations, np.float32)
    _bound(_write_kernel, shape, memory, table, rows[None], results)()
    return results[:, :count].T


def actor(
    layers: Layers, activation: str, copies: int, *normaliser: Any
) -> tuple[np.ndarray, partial[None], np.ndarray]:
    """A place for a few inputs, a call that passes them forward, and the place of the outputs.

    It first divides them by the `normaliser`'s scale, and clips them to its floor and ceiling.
    """
    widths = (layers[0][0].shape[1], *(len(biases) for _, biases in layers))
    wide = [_round_up(width, LINE) for width in widths]
    matrices = [np.ones((3, wide[0]), np.float32)]
    matrices[0][:, : widths[0]] = np.broadcast_arrays(*normaliser)
    for weights, biases in layers:
        matrices.append(np.zeros((weights.shape[1] + 1, _round_up(len(biases), LINE)), np.float32))
        matrices[-1][:-1, : len(biases)], matrices[-1][-1, : len(biases)] = weights.T, biases
    constants = _aligned(sum(matrix.size for matrix in matrices))
    np.concatenate(matrices, None, out=constants)
    units = _aligned(copies * sum(wide)).reshape(copies, -1)
    units[:] = 0
    run = _bound(_write_actor, Shape(widths, activation, copies), constants, units, units, units)
    return units[:, : widths[0]], run, units[:, -wide[-1] :][:, : widths[-1]]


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
        """Where each layer begins in a flat vector, and then where any log_std does."""
        return list(accumulate(((i + 1) * o for i, o in pairwise(self.widths)), initial=0))

    @cached_property
    def padded(self) -> int:
        """The length of each of VECTORS."""
        return _round_up(self.starts[-1] + self.stds, LINE)

    @property
    def stride(self) -> int:
        return self.chunk + LINE  # with a power of two, rows would evict each other

    @cached_property
    def heights(self) -> list[int]:
        """Rows of a chunk's samples, of each layer's units, and of each layer's errors."""
        return [self.fields, *self.widths[1:], *self.widths[1:-1], self.widths[-1] + self.stds]

    @cached_property
    def floats(self) -> int:
        return len(VECTORS) * self.padded + sum(self.heights) * self.stride


def _aligned(floats: int) -> np.ndarray:
    spare = np.empty(floats + LINE, np.float32)
    return spare[-spare.ctypes.data // 4 % LINE :][:floats]


def _round_up(number: int, step: int) -> int:
    return number + -number % step


# The gradient steps


def _write_kernel(code: "_Code", shape: Shape) -> None:
    memory, table, rows, numbers, steps, width = code.arguments
    vectors = {name: memory.at(i * shape.padded) for i, name in enumerate(VECTORS)}
    tops = accumulate(shape.heights[:-1], initial=0)
    first = len(VECTORS) * shape.padded
    blocks = [memory.at(first + top * shape.stride, shape.stride) for top in tops]
    units, errors = blocks[: len(shape.widths)], blocks[len(shape.widths) :]
    decays = code.variables([0, 1], 1)  # Adam's two, each to the power of the step
    number = {name: numbers.spread(i) for i, name in enumerate(Numbers._fields) if shape.objective}

    for step in code.loop(steps):
        for offset in code.loop(width, shape.chunk):
            for column in code.loop(shape.chunk):
                sample = table.at(rows.whole(step * width + offset + column) * shape.fields)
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


def _write_forward(code: "_Code", shape: Shape, weights: "_Matrix", units: Any) -> None:
    for depth, (inputs, outputs) in enumerate(pairwise(shape.widths)):
        layer = weights.at(shape.starts[depth], inputs)
        biases = layer.at((outputs, 0))
        for place, unit in _product(code, layer, units[depth], outputs, inputs, shape.chunk):
            units[depth + 1][place] = _activated(shape, depth, unit + biases.spread(place[0]))


def _write_actor(code: "_Code", shape: Shape) -> None:
    """With so few samples, each is a row, and the vectors run along a layer's units."""
    wide = [_round_up(width, LINE) for width in shape.widths]
    matrix, units = code.arguments[0].at(0, wide[0]), code.arguments[1].at(0, sum(wide))
    for copy in code.loop(shape.fields):
        for i in code.loop(wide[0], code.lanes):
            scale, floor, ceiling = (matrix[row, i] for row in range(3))
            units[copy, i] = (units[copy, i] / scale).at_least(floor).at_most(ceiling)
    for depth, (above, inputs) in enumerate(
        zip([2, *shape.widths], shape.widths[:-1], strict=False)
    ):
        matrix, after = matrix.at((above + 1, 0), wide[depth + 1]), units.at(wide[depth])
        for place, unit in _product(code, units, matrix, shape.fields, inputs, wide[depth + 1]):
            after[place] = _activated(shape, depth, unit + matrix[inputs, place[1]])
        units = after


def _activated(shape: Shape, depth: int, unit: "_Value") -> "_Value":
    if depth == len(shape.widths) - 2:
        return unit
    return unit.at_least(0) if shape.activation == "relu" else 1 - 2 / (_exp(2 * unit) + 1)


def _write_backward(
    code: "_Code", shape: Shape, vectors: Any, number: Any, units: Any, errors: Any
) -> None:
    """Add one chunk's part of the gradient."""
    starts, is_relu = shape.starts, shape.activation == "relu"
    log_stds = [vectors["weights"].spread(starts[-1] + i) for i in range(shape.stds)]
    for column in code.loop(shape.chunk, code.lanes):
        share, *fields = (units[0][i, column] for i in range(shape.widths[0], shape.fields))
        scores = [units[-1][i, column] for i in range(shape.widths[-1])]
        for i, slope in enumerate(_slopes(shape, number, scores, log_stds, fields)):
            errors[-1][i, column] = share * slope

    for depth, (inputs, outputs) in reversed(list(enumerate(pairwise(shape.widths)))):
        gradient, error = vectors["gradient"].at(starts[depth], inputs), errors[depth]
        _add_inner_products(code, shape, gradient, error, outputs, units[depth], inputs)
        biases = outputs + shape.stds * (error is errors[-1])  # log_std follows the last biases
        _add_inner_products(code, shape, gradient.at((outputs, 0), 1), error, biases, None, 1)
        back = vectors["weights"].at(starts[depth], inputs).transposed()
        for place, slope in (
            _product(code, back, error, inputs, outputs, shape.chunk) if depth else ()
        ):
            unit = units[depth][place]
            errors[depth - 1][place] = (
                (unit > 0).choose(slope, 0) if is_relu else slope * (1 - unit * unit)
            )


def _write_step(code: "_Code", shape: Shape, vectors: Any, number: Any, decays: Any) -> None:
    """The step of `descent.descend`. It leaves the gradient at zero."""
    weights, start, decay, correction, mean, square, gradient = vectors.values()
    norm = code.variables(["squared"])
    for i in code.loop(shape.padded, code.lanes):
        slope = gradient[i] + decay[i] * weights[i] + number["proximal"] * (weights[i] - start[i])
        gradient[i] = slope
        norm["squared"] += slope * slope
    (total,) = _lane_sums([norm["squared"]])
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


# The losses of `losses.Loss`, differentiated by hand


def _slopes(shape: Shape, number: Any, scores: Any, log_stds: Any, fields: Any) -> list["_Value"]:
    """The loss's derivative by each output, and then by each log_std."""
    if shape.objective == "critic":
        return [2 * (scores[0] - fields[0])]
    (advantage, old_log_prob, *rest), n = fields, len(scores)
    by_output = list(zip(scores, rest[:n], rest[n : 2 * n], rest[2 * n :], strict=True))
    if shape.choices:
        ends = pairwise(accumulate(shape.choices, initial=0))
        parts = [_categorical(by_output[first:last]) for first, last in ends]
        slopes = [slope for _, each in parts for slope in each]
    else:
        parts = [_gaussian(*each, s) for each, s in zip(by_output, log_stds, strict=True)]
        slopes = [each[by] for by in range(2) for _, each in parts]

    log_ratio = sum(log_prob for log_prob, _ in parts) - old_log_prob
    ratio = _exp(log_ratio)
    pull = (log_ratio > number["max_log_ratio"]).choose(0, ratio * advantage)
    if shape.objective == "clip":
        clipped = ratio.at_least(1 - number["clip_range"]).at_most(1 + number["clip_range"])
        pull = (ratio * advantage > clipped * advantage).choose(0, pull)
    beta, bonus = number["beta"] if shape.objective == "kl" else 0, number["entropy_bonus"]
    return [beta * kl - pull * log_prob - bonus * entropy for log_prob, kl, entropy in slopes]


def _gaussian(mean: Any, draw: Any, old_mean: Any, old_log_std: Any, log_std: Any) -> Any:
    """One dimension's log probability. Then, by the mean and by log_std, the derivatives of that,
    of the KL and of the entropy."""
    inverse = _exp(0 - log_std)
    z, moved = (draw - mean) * inverse, (mean - old_mean) * inverse
    spread = _exp(2 * (old_log_std - log_std)) + moved * moved
    log_prob = -0.5 * z * z - log_std - math.log(2 * math.pi) / 2
    return log_prob, [(z * inverse, moved * inverse, 0), (z * z - 1, 1 - spread, 1)]


def _categorical(options: Sequence[tuple[Any, ...]]) -> Any:
    """The same for one choice, by each option's score."""
    scores, chosen, olds, legal = zip(*options, strict=True)
    allowed = [(mask > 0).choose(x, IMPOSSIBLE) for x, mask in zip(scores, legal, strict=True)]
    top = reduce(_Value.at_least, allowed)
    log_total = sum(_exp(score - top) for score in allowed).log()  # type: ignore[union-attr]
    logs = [score - top - log_total for score in allowed]
    cells = [(_exp(log), log, *rest) for log, *rest in zip(logs, chosen, olds, strict=True)]
    surprise = sum(p * log for p, log, _, _ in cells)
    slopes = [(drawn - p, p - old, p * (surprise - log)) for p, log, drawn, old in cells]
    return sum(drawn * log for _, log, drawn, _ in cells), slopes


def _exp(x: "_Value") -> "_Value":
    """2ⁿ·eʳ for a small r. Far below zero it is 0, as tiny numbers slow some CPUs a hundredfold."""
    shifter = 1.5 * 2**23 + 127  # adding it leaves n, with float32's bias, in the lowest bits
    shifted = x.at_most(88) * math.log2(math.e) + shifter
    n, coarse = shifted - shifter, 355 / 512  # log 2 to few bits, so that its multiples are exact
    r = x - n * coarse - n * (math.log(2) - coarse)
    series = reduce(lambda rest, k: rest * r + 1 / math.factorial(k), range(7, -1, -1), x.like(0))
    return (x < -60).choose(0, series * shifted.as_exponent())


# Matrix products, a tile of sums at a time, which stays in the CPU's registers


def _product(
    code: "_Code", left: "_Matrix", right: "_Matrix", rows: int, depth: int, columns: int
) -> Iterator[tuple[tuple[Any, Any], "_Value"]]:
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


def _add_inner_products(
    code: "_Code", shape: Shape, out: Any, left: Any, rows: int, right: Any, columns: int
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
            totals = _lane_sums([sums[i, j % len(across)] for i in down for j in range(4)])
            for i in down:
                which, lane = divmod(4 * i, code.lanes)
                out.at((top + i, first)).add(totals[which].pick([lane + j for j in across]))


def _tiles(code: "_Code", total: int, size: int) -> Iterator[tuple[Any, range]]:
    """Where each tile begins, and its own indices: a loop of whole tiles, and then the rest."""
    whole, rest = total - total % size, total % size
    yield from ((first, range(size)) for first in (code.loop(whole, size) if whole else ()))
    yield from [(whole, range(rest))] * bool(rest)


def _lane_sums(vectors: list["_Value"]) -> list["_Value"]:
    """Vectors whose lanes, in order, are the sums of `vectors`."""
    lanes = vectors[0].value.type.count
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        even, odd = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        vectors = [a.pick(even, b) + a.pick(odd, b) for a, b in pairs]
    return vectors


# Python's operators, indices and loops, written out as LLVM's instructions

WHOLE, INDEX, FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()


class _Value:
    """A whole number, or a vector of floats. Nothing here turns a NaN into a number."""

    def __init__(self, build: ir.IRBuilder, value: Any) -> None:
        self.build, self.value = build, value

    def like(self, other: Any) -> "_Value":
        if isinstance(other, _Value):
            return other
        kind = self.value.type
        return self._new(kind(other if kind == WHOLE else [float(np.float32(other))] * kind.count))

    def _arithmetic(self, name: str, swap: bool, other: Any) -> "_Value":
        operands = (self.value, self.like(other).value)[:: -1 if swap else 1]
        if self.value.type == WHOLE:
            return self._new(getattr(self.build, name)(*operands))
        return self._new(getattr(self.build, f"f{name}")(*operands, flags=["contract"]))

    __add__ = __radd__ = partialmethod(_arithmetic, "add", False)
    __mul__ = __rmul__ = partialmethod(_arithmetic, "mul", False)
    __sub__ = partialmethod(_arithmetic, "sub", False)
    __rsub__ = partialmethod(_arithmetic, "sub", True)
    __truediv__ = partialmethod(_arithmetic, "div", False)
    __rtruediv__ = partialmethod(_arithmetic, "div", True)

    def __gt__(self, other: Any) -> "_Value":
        return self._new(self.build.fcmp_ordered(">", self.value, self.like(other).value))

    def __lt__(self, other: Any) -> "_Value":
        return self.like(other) > self

    def choose(self, yes: Any, no: Any) -> "_Value":
        like = (yes if isinstance(yes, _Value) else no).like
        return self._new(self.build.select(self.value, like(yes).value, like(no).value))

    def at_least(self, bound: Any) -> "_Value":
        return (self < bound).choose(bound, self)

    def at_most(self, bound: Any) -> "_Value":
        return (self > bound).choose(bound, self)

    def _call(self, name: str) -> "_Value":
        kind, module = self.value.type, self.build.module
        name = f"llvm.{name}.v{kind.count}f32"
        function = module.globals.get(name) or ir.Function(
            module, ir.FunctionType(kind, [kind]), name
        )
        return self._new(self.build.call(function, [self.value]))

    sqrt, log = partialmethod(_call, "sqrt"), partialmethod(_call, "log")

    def as_exponent(self) -> "_Value":
        bits = ir.VectorType(INDEX, self.value.type.count)
        moved = self.build.shl(self.build.bitcast(self.value, bits), bits([23] * bits.count))
        return self._new(self.build.bitcast(moved, self.value.type))

    def pick(self, lanes: Sequence[int], then: "_Value | None" = None) -> "_Value":
        indices = ir.VectorType(INDEX, len(lanes))(list(lanes))
        return self._new(self.build.shuffle_vector(self.value, (then or self).value, indices))

    def _new(self, value: Any) -> "_Value":
        return _Value(self.build, value)


@dataclass(frozen=True)
class _Matrix:
    """Memory, indexed by a place or by (row, column). An item is the vector that begins there."""

    code: "_Code"
    pointer: Any
    strides: tuple[int, int] = (0, 1)

    def at(self, place: Any, stride: int | None = None) -> "_Matrix":
        if isinstance(place, tuple):
            place = place[0] * self.strides[0] + place[1] * self.strides[1]
        offset = place.value if isinstance(place, _Value) else WHOLE(place)
        pointer = self.code.build.gep(self.pointer, [offset], inbounds=True, source_etype=FLOAT)
        return _Matrix(self.code, pointer, (stride, 1) if stride else self.strides)

    def transposed(self) -> "_Matrix":
        return replace(self, strides=(self.strides[1], self.strides[0]))

    def __getitem__(self, place: Any) -> _Value:
        return self.at(place)._load(self.code.vector)

    def __setitem__(self, place: Any, vector: _Value) -> None:
        self.code.build.store(vector.value, self.at(place).pointer, align=4)

    def spread(self, place: Any) -> _Value:
        """One float, in every lane."""
        return self.at(place)._load(ir.VectorType(FLOAT, 1)).pick([0] * self.code.lanes)

    def whole(self, place: Any) -> _Value:
        build = self.code.build
        return _Value(build, build.zext(self.at(place)._load(INDEX).value, WHOLE))

    def copy(self, source: "_Matrix") -> None:
        self[0] = source._load(FLOAT)

    def add(self, vector: _Value) -> None:
        self[0] = self._load(vector.value.type) + vector

    def _load(self, kind: ir.Type) -> _Value:
        return _Value(self.code.build, self.code.build.load(self.pointer, align=4, typ=kind))


class _Variables:
    """Vectors by name, which a loop may change. LLVM keeps them in registers."""

    def __init__(self, build: ir.IRBuilder, slots: dict[Any, Any]) -> None:
        self.build, self.slots = build, slots

    def __getitem__(self, name: Any) -> _Value:
        return _Value(self.build, self.build.load(self.slots[name]))

    def __setitem__(self, name: Any, vector: _Value) -> None:
        self.build.store(vector.value, self.slots[name])


class _Code:
    """One function of four arrays and two whole numbers."""

    def __init__(self, lanes: int) -> None:
        self.module, self.lanes, self.vector = ir.Module(), lanes, ir.VectorType(FLOAT, lanes)
        signature = ir.FunctionType(ir.VoidType(), [ir.PointerType()] * 4 + [WHOLE] * 2)
        function = ir.Function(self.module, signature, "kernel")
        self.build = ir.IRBuilder(function.append_basic_block())
        arrays = [_Matrix(self, pointer) for pointer in function.args[:4]]
        self.arguments: list[Any] = arrays + [_Value(self.build, x) for x in function.args[4:]]

    def variables(self, names: Sequence[Any], value: float = 0) -> _Variables:
        with self.build.goto_entry_block():
            slots = {name: self.build.alloca(self.vector) for name in names}
        for slot in slots.values():
            self.build.store(self.vector([float(value)] * self.vector.count), slot)
        return _Variables(self.build, slots)

    def loop(self, stop: Any, step: int = 1) -> Iterator[_Value]:
        """range(0, stop, step). Python runs the body once, to write it."""
        build, before = self.build, self.build.block
        test, body, after = (build.append_basic_block() for _ in range(3))
        build.branch(test)
        build.position_at_end(test)
        counter = _Value(build, build.phi(WHOLE))
        build.cbranch(build.icmp_signed("<", counter.value, counter.like(stop).value), body, after)
        build.position_at_end(body)
        yield counter
        counter.value.add_incoming(WHOLE(0), before)
        counter.value.add_incoming((counter + step).value, build.block)
        build.branch(test)
        build.position_at_end(after)


# Compiling

Writer = Callable[[_Code, Shape], None]


@cache
def _host() -> tuple[str, int]:
    """This CPU's features, and the floats in its vectors."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    return features.flatten(), 16 if features.get("avx512f") else 8 if features.get("avx") else 4


def this_machine() -> llvm.TargetMachine:
    features, target = _host()[0], llvm.Target.from_default_triple()
    return target.create_target_machine(llvm.get_host_cpu_name(), features, jit=True)


def _machine_code(write: Writer, shape: Shape) -> bytes:
    code, machine = _Code(_host()[1]), this_machine()
    write(code, shape)
    code.build.ret_void()
    module, passes = llvm.parse_assembly(str(code.module)), llvm.create_new_module_pass_manager()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(module)


def _bound(write: Writer, shape: Shape, *arrays: np.ndarray) -> partial[None]:
    """The kernel on these four arrays, and the third one's sizes."""
    call = partial(_compiled(write, shape), *(x.ctypes.data for x in arrays), *arrays[2].shape)
    vars(call)["arrays"] = arrays  # which must live as long
    return call


@lru_cache(maxsize=64)
def _compiled(write: Writer, shape: Shape) -> Callable[..., None]:
    recipe = write.__name__, shape, SOURCE, _host(), llvm.llvm_version_info, this_machine().triple
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), this_machine())
    machine_code = cached_bytes("kernels", repr(recipe), partial(_machine_code, write, shape))
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    function: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 2)(
        engine.get_function_address("kernel")
    )
    function.engine = engine  # which owns the instructions
    return function
