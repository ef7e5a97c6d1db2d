"""Compile a kernel for this CPU, or take its machine code from the cache."""

import ctypes
from collections.abc import Callable
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from fedrac.core.files import cached_bytes
from fedrac.models.kernel.code import Code
from fedrac.models.kernel.shape import Shape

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
