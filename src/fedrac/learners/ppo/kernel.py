"""PPO's epochs on a small perceptron as one kernel: `fits.fit`, to rounding, and much sooner.

XLA runs a gradient step as dozens of operations, each a pass over memory. Here a step is its
matrix products and little else. The code is written for the network's very shape, and llvmlite
compiles it for this CPU, so that a user needs no compiler.

A sample is a column, as in `networks.forward`, and a minibatch passes in chunks of columns.
Functions that take `code` compute nothing: they write the instructions that will.
"""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial, partialmethod, reduce
from itertools import accumulate, pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from fedrac.core.files import cached_bytes
from fedrac.learners.descent import ADAM, Descent
from fedrac.learners.distributions import IMPOSSIBLE, LOG_TWO_PI
from fedrac.learners.ppo.fits import ActorSamples, CriticSamples, Learner
from fedrac.learners.ppo.losses import Loss

MOST_UNITS = 400  # in a layer. Wider ones outgrow the caches, and XLA is then as fast
MOST_OUTPUTS = 32  # each has instructions of its own
LINE = 16  # floats in a cache line, and in the widest vector
SOURCE = Path(__file__).read_bytes()  # as it is on import, for the cache's key

Samples = ActorSamples | CriticSamples


def covers(learner: Learner, samples: Samples) -> bool:
    widths = learner.layout.widths
    is_small = max(widths) <= MOST_UNITS and widths[-1] <= MOST_OUTPUTS
    return is_small and type(learner.loss) is Loss and getattr(samples, "twins", None) is None


class Fused:
    """Fits one network to these samples, in minibatches of `batch_size`."""

    def __init__(self, learner: Learner, samples: Samples, batch_size: int) -> None:
        layout, loss = learner.layout, learner.loss
        self._learner, self.samples = learner, samples
        self._table = _table(learner, samples, batch_size)
        self._shape = _Shape(
            layout.widths,
            layout.activation,
            learner.choices,
            loss.objective if learner.network == "actor" else "critic",
            learner.optimizer,
            self._table.shape[1],
            chunk=next((n for n in (128, 64, 32) if -batch_size % n <= batch_size / 4), LINE),
            lanes=_host()[1],
        )
        self._memory = _aligned(self._shape.floats)
        self._vectors = self._memory[: len(VECTORS) * self._shape.padded].reshape(len(VECTORS), -1)
        for name, part in layout.parts.items():
            if name.endswith("weights") and learner.network == "critic":
                self._vectors[VECTORS.index("decay"), part.span] = 2 * loss.critic_l2

    def __call__(self, start: np.ndarray, descent: Descent, beta: float) -> np.ndarray:
        learner, shape, loss = self._learner, self._shape, self._learner.loss
        batches, rate, (proximal, correction) = descent
        width = _round_up(batches.shape[1], shape.chunk)
        rows = np.full((len(batches), width), len(self._table) - 1, np.int32)
        rows[:, : batches.shape[1]] = batches
        vectors = self._vectors[:, : learner.layout.size]
        vectors[:2], vectors[2], vectors[3:5] = start, 0 if correction is None else correction, 0
        limits = learner.max_gradient_norm, loss.clip_range, math.log(loss.max_ratio)
        numbers = np.array([rate, proximal or 0, beta, loss.entropy_bonus, *limits], np.float32)
        arrays = self._memory, self._table, rows, numbers
        _compiled(shape)(*(array.ctypes.data for array in arrays), len(batches), width)
        return vectors[0].copy()


VECTORS = ("weights", "start", "correction", "mean", "square", "gradient", "decay")
NUMBERS = ("rate", "proximal", "beta", "entropy_bonus", "max_norm", "clip_range", "max_log_ratio")


class _Shape(NamedTuple):
    """All that the instructions depend on."""

    widths: tuple[int, ...]
    activation: str
    choices: tuple[int, ...]
    objective: str  # "kl", "clip" or "critic"
    optimizer: str
    fields: int  # of a sample
    chunk: int
    lanes: int

    @property
    def stds(self) -> int:
        return 0 if self.choices or self.objective == "critic" else self.widths[-1]

    @property
    def padded(self) -> int:
        """The length of each of VECTORS."""
        return _round_up(sum((i + 1) * o for i, o in pairwise(self.widths)) + self.stds, LINE)

    @property
    def stride(self) -> int:
        return self.chunk + LINE  # with a power of two, rows would evict each other

    @property
    def heights(self) -> list[int]:
        """Rows of a chunk's samples, of each layer's units, and of each layer's errors."""
        return [self.fields, *self.widths[1:], *self.widths[1:-1], self.widths[-1] + self.stds]

    @property
    def floats(self) -> int:
        return len(VECTORS) * self.padded + sum(self.heights) * self.stride


def _table(learner: Learner, samples: Samples, batch_size: int) -> np.ndarray:
    """A sample a row: its observation, its share of the mean, and what its loss takes.

    One more row has no share. It fills a minibatch's last chunk.
    """
    count = len(samples.observations)
    if isinstance(samples, CriticSamples):
        fields = [samples.targets]
    elif not learner.choices:
        fields = [samples.advantages, samples.old_log_probs, samples.draws, *samples.old]
    else:
        sizes, old = list(enumerate(learner.choices)), np.exp(samples.old.log_probs)
        fields = [samples.advantages, samples.old_log_probs]
        fields += [samples.draws[:, [choice]] == np.arange(size) for choice, size in sizes]
        fields += [old[:, choice, :size] for choice, size in sizes]
        fields += [
            np.ones((count, sum(learner.choices))) if samples.masks is None else samples.masks
        ]
    table = np.column_stack([samples.observations, np.full(count, 1 / batch_size), *fields])
    return np.concatenate([table, np.zeros_like(table[:1])], dtype=np.float32)


def _aligned(floats: int) -> np.ndarray:
    spare = np.zeros(floats + LINE, np.float32)
    return spare[-spare.ctypes.data // 4 % LINE :][:floats]


def _round_up(number: int, step: int) -> int:
    return number + -number % step


# The gradient steps


def _write_epochs(code: "_Code", shape: _Shape) -> None:
    memory, table, rows, numbers, steps, width = code.arguments
    vectors = {name: memory.at(i * shape.padded) for i, name in enumerate(VECTORS)}
    number = {name: numbers.spread(i) for i, name in enumerate(NUMBERS)}
    tops = accumulate(shape.heights[:-1], initial=0)
    first = len(VECTORS) * shape.padded
    blocks = [memory.at(first + top * shape.stride, shape.stride) for top in tops]
    units, errors = blocks[: len(shape.widths)], blocks[len(shape.widths) :]
    decays = code.variables([0, 1], 1)  # Adam's two, each to the power of the step

    for step in code.loop(steps):
        for offset in code.loop(width, shape.chunk):
            for column in code.loop(shape.chunk):
                sample = table.at(rows.whole(step * width + offset + column) * shape.fields)
                for field in code.loop(shape.fields):
                    units[0].at((field, column)).copy(sample.at(field))
            _write_gradient(code, shape, vectors, number, units, errors)
        _write_step(code, shape, vectors, number, decays)


def _write_gradient(
    code: "_Code", shape: _Shape, vectors: Any, number: Any, units: Any, errors: Any
) -> None:
    """Add one chunk's part of the gradient: a pass forward, the loss's slopes, and a pass back."""
    sizes, is_relu = list(pairwise(shape.widths)), shape.activation == "relu"
    starts = list(accumulate(((inputs + 1) * outputs for inputs, outputs in sizes), initial=0))
    layers = [vectors["weights"].at(start, i) for start, (i, _) in zip(starts, sizes, strict=False)]

    for depth, (inputs, outputs) in enumerate(sizes):
        biases = layers[depth].at((outputs, 0))
        for place, unit in _product(code, shape, layers[depth], units[depth], outputs, inputs):
            unit += biases.spread(place[0])
            if depth < len(sizes) - 1:
                unit = unit.at_least(0) if is_relu else 1 - 2 / (_exp(2 * unit) + 1)
            units[depth + 1][place] = unit

    log_stds = [vectors["weights"].spread(starts[-1] + i) for i in range(shape.stds)]
    for column in code.loop(shape.chunk, shape.lanes):
        share, *fields = (units[0][i, column] for i in range(shape.widths[0], shape.fields))
        scores = [units[-1][i, column] for i in range(shape.widths[-1])]
        for i, slope in enumerate(_slopes(shape, number, scores, log_stds, fields)):
            errors[-1][i, column] = share * slope

    for depth, (inputs, outputs) in reversed(list(enumerate(sizes))):
        gradient, error = vectors["gradient"].at(starts[depth], inputs), errors[depth]
        _add_inner_products(code, shape, gradient, error, outputs, units[depth], inputs)
        biases = outputs + shape.stds * (error is errors[-1])  # log_std follows the last biases
        _add_inner_products(code, shape, gradient.at((outputs, 0), 1), error, biases, None, 1)
        back = _product(code, shape, layers[depth].transposed(), error, inputs, outputs)
        for place, slope in back if depth else ():
            unit = units[depth][place]
            errors[depth - 1][place] = (
                (unit > 0).choose(slope, 0) if is_relu else slope * (1 - unit * unit)
            )


def _write_step(code: "_Code", shape: _Shape, vectors: Any, number: Any, decays: Any) -> None:
    """The step of `descent.descend`. It leaves the gradient at zero."""
    weights, start, correction, mean, square, gradient, decay = vectors.values()
    norm = code.variables(["squared"])
    for i in code.loop(shape.padded, shape.lanes):
        slope = gradient[i] + decay[i] * weights[i] + number["proximal"] * (weights[i] - start[i])
        gradient[i] = slope
        norm["squared"] += slope * slope
    (total,) = _lane_sums([norm["squared"]])
    shrink = (number["max_norm"] / total.sqrt()).at_most(1)
    decays[0], decays[1] = decays[0] * ADAM["b1"], decays[1] * ADAM["b2"]
    unbias = 1 / (1 - decays[0]), 1 / (1 - decays[1])
    for i in code.loop(shape.padded, shape.lanes):
        direction = shrink * gradient[i]
        if shape.optimizer == "adam":
            mean[i] = ADAM["b1"] * mean[i] + (1 - ADAM["b1"]) * direction
            square[i] = ADAM["b2"] * square[i] + (1 - ADAM["b2"]) * direction * direction
            direction = mean[i] * unbias[0] / ((square[i] * unbias[1]).sqrt() + ADAM["eps"])
        weights[i] -= number["rate"] * (direction + correction[i])
        gradient[i] = direction.like(0)


# The losses of `losses.Loss`, differentiated by hand


def _slopes(shape: _Shape, number: Any, scores: Any, log_stds: Any, fields: Any) -> list["_Value"]:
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
    log_prob = -0.5 * z * z - log_std - LOG_TWO_PI / 2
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
    code: "_Code", shape: _Shape, left: "_Matrix", right: "_Matrix", rows: int, depth: int
) -> Iterator[tuple[tuple[Any, Any], "_Value"]]:
    """Each place in left @ right, and the vector that belongs there."""
    across = range(0, min(shape.chunk, (2 if shape.lanes == 8 else 4) * shape.lanes), shape.lanes)
    for column in code.loop(shape.chunk, across.stop):
        for top, down in _tiles(code, rows, 6):
            sums = code.variables(cells := list(product(down, across)))
            for k in code.loop(depth):
                vectors = {j: right[k, column + j] for j in across}
                for i in down:
                    factor = left.spread((top + i, k))
                    for j in across:
                        sums[i, j] += factor * vectors[j]
            yield from (((top + i, column + j), sums[i, j]) for i, j in cells)


def _add_inner_products(
    code: "_Code", shape: _Shape, out: Any, left: Any, rows: int, right: Any, columns: int
) -> None:
    """out += left @ right.T. With no `right`, it is a row of ones."""
    for top, down in _tiles(code, rows, 2 if shape.lanes == 8 else 4):
        for first, across in _tiles(code, columns, 4):
            sums = code.variables(list(product(down, across)))
            for k in code.loop(shape.chunk, shape.lanes):
                vectors = [right[first + j, k] if right else 1 for j in across]
                for i in down:
                    factor = left[top + i, k]
                    for j in across:
                        sums[i, j] += factor * vectors[j]
            totals = _lane_sums([sums[i, j % len(across)] for i in down for j in range(4)])
            for i in down:
                which, lane = divmod(4 * i, shape.lanes)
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
        return self.at(place)._load(ir.VectorType(FLOAT, 1)).pick([0] * self.code.vector.count)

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
        self.module, self.vector = ir.Module(), ir.VectorType(FLOAT, lanes)
        signature = ir.FunctionType(ir.VoidType(), [ir.PointerType()] * 4 + [WHOLE] * 2)
        function = ir.Function(self.module, signature, "epochs")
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


@cache
def _host() -> tuple[str, int]:
    """This CPU's features, and the floats in its vectors."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    return features.flatten(), 16 if features.get("avx512f") else 8 if features.get("avx") else 4


def _machine() -> llvm.TargetMachine:
    features, target = _host()[0], llvm.Target.from_default_triple()
    return target.create_target_machine(llvm.get_host_cpu_name(), features, jit=True)


def _machine_code(shape: _Shape) -> bytes:
    code, machine = _Code(shape.lanes), _machine()
    _write_epochs(code, shape)
    code.build.ret_void()
    module, passes = llvm.parse_assembly(str(code.module)), llvm.create_new_module_pass_manager()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(module)


@lru_cache(maxsize=32)
def _compiled(shape: _Shape) -> Callable[..., None]:
    recipe = shape, ADAM, IMPOSSIBLE, SOURCE, _host(), llvm.llvm_version_info, _machine().triple
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    machine_code = cached_bytes("kernels", repr(recipe), partial(_machine_code, shape))
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 2)
    function: Any = signature(engine.get_function_address("epochs"))
    function.engine = engine  # which owns the instructions
    return function
