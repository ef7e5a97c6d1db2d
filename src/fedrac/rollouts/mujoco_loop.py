"""The policy and MuJoCo's `mj_step` by turns, in machine code, with no Python between them."""

import ctypes
from functools import lru_cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from fedrac.envs.robots import mujoco_library
from fedrac.models.kernel.compiling import this_machine
from fedrac.models.policy import Policy
from fedrac.rollouts.stepper import actor_kernel

WHOLE, FLOAT, DOUBLE = ir.IntType(64), ir.FloatType(), ir.DoubleType()
POINTER, VOID = ir.PointerType(), ir.VoidType()


class Addresses(NamedTuple):
    """The loop's arguments. The actor's own follow them, and last the number of steps."""

    model: Any
    data: Any
    qpos: Any
    qvel: Any
    ctrl: Any
    mean: Any
    centred: Any
    outputs: Any
    draws: Any
    states: Any


class Loop:
    """A state is the positions and then the speeds. The policy sees all of it but the first."""

    def __init__(self, robot: Any, policy: Policy, sight: np.ndarray, bounds: Any) -> None:
        """It stops at a state that is not strictly within `bounds`: (low, high) for each number."""
        model, data = robot.model, robot.data
        centred, self._actor, outputs = actor_kernel(policy, sight, 1)
        self._data, self._mean = data, policy.normalise.mean.astype(np.float64)
        callees = _address(self._actor.func), _address(mujoco_library().mj_step)
        self._run = _compiled(callees, model.nq, model.nv, model.nu, robot.frame_skip, bounds)
        arrays = data.qpos, data.qvel, data.ctrl, self._mean, centred, outputs
        self._fixed = model._address, data._address, *(array.ctypes.data for array in arrays)

    def __call__(self, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The states from the present one on, and the draws between them."""
        draws, first = np.array(noise, np.float32, order="C"), [*self._data.qpos, *self._data.qvel]
        states = np.empty((len(draws) + 1, len(first)))
        states[0], places = first, (draws.ctypes.data, states.ctypes.data)
        taken = self._run(*self._fixed, *places, *self._actor.args, len(draws))
        return states[: taken + 1], draws[:taken]


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


@lru_cache(maxsize=64)
def _compiled(callees: tuple[int, int], *robot: Any) -> Any:
    module, pointers = ir.Module(), len(Addresses._fields) + 4
    _write(_declared(module, "loop", pointers, 3, WHOLE), *robot)
    parsed = llvm.parse_assembly(str(module))
    engine = llvm.create_mcjit_compiler(parsed, this_machine())
    for name, address in zip(("actor", "mj_step"), callees, strict=True):
        engine.add_global_mapping(parsed.get_function(name), address)
    engine.finalize_object()
    kinds = [ctypes.c_void_p] * pointers + [ctypes.c_int64] * 3
    run: Any = ctypes.CFUNCTYPE(ctypes.c_int64, *kinds)(engine.get_function_address("loop"))
    run.engine = engine  # which owns the instructions
    return run


def _declared(module: ir.Module, name: str, pointers: int, wholes: int, gives: Any = VOID) -> Any:
    return ir.Function(
        module, ir.FunctionType(gives, [POINTER] * pointers + [WHOLE] * wholes), name
    )


def _write(function: ir.Function, nq: int, nv: int, nu: int, frames: int, bounds: Any) -> None:
    *actors, steps = function.args[len(Addresses._fields) :]
    at = Addresses(*function.args[: len(Addresses._fields)])
    entry, body, end = (function.append_basic_block() for _ in range(3))
    code, module = ir.IRBuilder(entry), function.module
    actor, mj_step = _declared(module, "actor", 4, 2), _declared(module, "mj_step", 2, 0)

    def place(kind: ir.Type, array: Any, i: int, row: Any = None, width: int = 0) -> Any:
        offset = code.add(code.mul(row, WHOLE(width)), WHOLE(i)) if row else WHOLE(i)
        return code.gep(array, [offset], source_etype=kind)

    def read(kind: ir.Type, *where: Any) -> Any:
        return code.load(place(kind, *where), typ=kind)

    code.branch(body)
    code.position_at_end(body)
    step = code.phi(WHOLE)
    for i in range(nq + nv - 1):
        seen = code.fpext(
            code.fptrunc(read(DOUBLE, at.states, i + 1, step, nq + nv), FLOAT), DOUBLE
        )
        centred = code.fsub(seen, read(DOUBLE, at.mean, i))
        code.store(code.fptrunc(centred, FLOAT), place(FLOAT, at.centred, i))
    code.call(actor, actors)
    for i in range(nu):
        draw = code.fadd(read(FLOAT, at.draws, i, step, nu), read(FLOAT, at.outputs, i))
        code.store(draw, place(FLOAT, at.draws, i, step, nu))
        code.store(code.fpext(draw, DOUBLE), place(DOUBLE, at.ctrl, i))  # MuJoCo clips it
    for _ in range(frames):
        code.call(mj_step, [at.model, at.data])

    taken = code.add(step, WHOLE(1))
    goes_on = code.icmp_signed("<", taken, steps)
    state = [read(DOUBLE, at.qpos, i) for i in range(nq)]
    state += [read(DOUBLE, at.qvel, i) for i in range(nv)]
    for i, number in enumerate(state):
        code.store(number, place(DOUBLE, at.states, i, taken, nq + nv))
    for number, (low, high) in zip(state, bounds, strict=False):
        goes_on = code.and_(goes_on, code.fcmp_ordered(">", number, DOUBLE(low)))
        goes_on = code.and_(goes_on, code.fcmp_ordered("<", number, DOUBLE(high)))
    step.add_incoming(WHOLE(0), entry)
    step.add_incoming(taken, body)
    code.cbranch(goes_on, body, end)
    ir.IRBuilder(end).ret(taken)
