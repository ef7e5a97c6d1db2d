"""Write LLVM's instructions with Python's operators, and compile them for this CPU.

The machine code is cached.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial, partialmethod
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from fedrac.core.files import cached_bytes
from fedrac.models.kernel.shape import Shape

WHOLE = ir.IntType(64)
INDEX = ir.IntType(32)
FLOAT = ir.FloatType()


class Value:
    """A whole number, or a vector of floats. Nothing here turns a NaN into a number."""

    def __init__(self, build: ir.IRBuilder, value: Any) -> None:
        self.build = build
        self.value = value

    def like(self, other: Any) -> "Value":
        if isinstance(other, Value):
            return other
        kind = self.value.type
        return self._new(kind(other if kind == WHOLE else [float(np.float32(other))] * kind.count))

    def _arithmetic(self, name: str, swap: bool, other: Any) -> "Value":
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

    def __gt__(self, other: Any) -> "Value":
        return self._new(self.build.fcmp_ordered(">", self.value, self.like(other).value))

    def __lt__(self, other: Any) -> "Value":
        return self.like(other) > self

    def choose(self, yes: Any, no: Any) -> "Value":
        like = (yes if isinstance(yes, Value) else no).like
        return self._new(self.build.select(self.value, like(yes).value, like(no).value))

    def at_least(self, bound: Any) -> "Value":
        return (self < bound).choose(bound, self)

    def at_most(self, bound: Any) -> "Value":
        return (self > bound).choose(bound, self)

    def _call(self, name: str) -> "Value":
        kind = self.value.type
        module = self.build.module
        name = f"llvm.{name}.v{kind.count}f32"
        function = module.globals.get(name) or ir.Function(
            module, ir.FunctionType(kind, [kind]), name
        )
        return self._new(self.build.call(function, [self.value]))

    sqrt = partialmethod(_call, "sqrt")
    log = partialmethod(_call, "log")

    def as_exponent(self) -> "Value":
        bits = ir.VectorType(INDEX, self.value.type.count)
        moved = self.build.shl(self.build.bitcast(self.value, bits), bits([23] * bits.count))
        return self._new(self.build.bitcast(moved, self.value.type))

    def pick(self, lanes: Sequence[int], then: "Value | None" = None) -> "Value":
        indices = ir.VectorType(INDEX, len(lanes))(list(lanes))
        return self._new(self.build.shuffle_vector(self.value, (then or self).value, indices))

    def _new(self, value: Any) -> "Value":
        return Value(self.build, value)


@dataclass(frozen=True)
class Matrix:
    """Memory, indexed by a place or by (row, column). An item is the vector that begins there."""

    code: "Code"
    pointer: Any
    strides: tuple[int, int] = (0, 1)

    def at(self, place: Any, stride: int | None = None) -> "Matrix":
        if isinstance(place, tuple):
            place = place[0] * self.strides[0] + place[1] * self.strides[1]
        offset = place.value if isinstance(place, Value) else WHOLE(place)
        pointer = self.code.build.gep(self.pointer, [offset], inbounds=True, source_etype=FLOAT)
        return Matrix(self.code, pointer, (stride, 1) if stride else self.strides)

    def transposed(self) -> "Matrix":
        return replace(self, strides=(self.strides[1], self.strides[0]))

    def __getitem__(self, place: Any) -> Value:
        return self.at(place)._load(self.code.vector)

    def __setitem__(self, place: Any, vector: Value) -> None:
        self.code.build.store(vector.value, self.at(place).pointer, align=4)

    def spread(self, place: Any) -> Value:
        """Return one float, in every lane."""
        return self.at(place)._load(ir.VectorType(FLOAT, 1)).pick([0] * self.code.lanes)

    def integer(self, place: Any) -> Value:
        build = self.code.build
        return Value(build, build.zext(self.at(place)._load(INDEX).value, WHOLE))

    def copy(self, source: "Matrix") -> None:
        self[0] = source._load(FLOAT)

    def add(self, vector: Value) -> None:
        self[0] = self._load(vector.value.type) + vector

    def _load(self, kind: ir.Type) -> Value:
        return Value(self.code.build, self.code.build.load(self.pointer, align=4, typ=kind))


class _Variables:
    """Vectors by name, which a loop may change. LLVM keeps them in registers."""

    def __init__(self, build: ir.IRBuilder, slots: dict[Any, Any]) -> None:
        self.build = build
        self.slots = slots

    def __getitem__(self, name: Any) -> Value:
        return Value(self.build, self.build.load(self.slots[name]))

    def __setitem__(self, name: Any, vector: Value) -> None:
        self.build.store(vector.value, self.slots[name])


class Code:
    """One function of four arrays and two whole numbers."""

    def __init__(self, lanes: int) -> None:
        self.module = ir.Module()
        self.lanes = lanes
        self.vector = ir.VectorType(FLOAT, lanes)
        signature = ir.FunctionType(ir.VoidType(), [ir.PointerType()] * 4 + [WHOLE] * 2)
        function = ir.Function(self.module, signature, "kernel")
        self.build = ir.IRBuilder(function.append_basic_block())
        arrays = [Matrix(self, pointer) for pointer in function.args[:4]]
        self.arguments: list[Any] = arrays + [Value(self.build, x) for x in function.args[4:]]

    def variables(self, names: Sequence[Any], value: float = 0) -> _Variables:
        with self.build.goto_entry_block():
            slots = {name: self.build.alloca(self.vector) for name in names}
        for slot in slots.values():
            self.build.store(self.vector([float(value)] * self.vector.count), slot)
        return _Variables(self.build, slots)

    def loop(self, stop: Any, step: int = 1) -> Iterator[Value]:
        """Write a loop over range(0, stop, step). Python runs the body once, to write it."""
        build = self.build
        before = self.build.block
        test, body, after = (build.append_basic_block() for _ in range(3))
        build.branch(test)
        build.position_at_end(test)
        counter = Value(build, build.phi(WHOLE))
        build.cbranch(build.icmp_signed("<", counter.value, counter.like(stop).value), body, after)
        build.position_at_end(body)
        yield counter
        counter.value.add_incoming(WHOLE(0), before)
        counter.value.add_incoming((counter + step).value, build.block)
        build.branch(test)
        build.position_at_end(after)


# As it is on import, for the cache's key.
SOURCE = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]

Writer = Callable[[Code, Shape], None]


@cache
def _host() -> tuple[str, int]:
    """Return this CPU's features, and the number of floats in its vectors."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    return features.flatten(), 16 if features.get("avx512f") else 8 if features.get("avx") else 4


def this_machine() -> llvm.TargetMachine:
    """Return LLVM's target for this CPU."""
    features = _host()[0]
    target = llvm.Target.from_default_triple()
    return target.create_target_machine(llvm.get_host_cpu_name(), features, jit=True)


def _machine_code(write: Writer, shape: Shape) -> bytes:
    code = Code(_host()[1])
    machine = this_machine()
    write(code, shape)
    code.build.ret_void()
    module = llvm.parse_assembly(str(code.module))
    passes = llvm.create_new_module_pass_manager()
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_loop_unroll_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(module)


def bound(write: Writer, shape: Shape, *arrays: np.ndarray) -> partial[None]:
    """Return a call of the kernel on these four arrays, and on the third one's sizes."""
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
