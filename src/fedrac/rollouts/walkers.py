"""Hopper and Half Cheetah, with the policy and MuJoCo's `mj_step` in one loop of machine code."""

import ctypes
from functools import lru_cache
from typing import Any, NamedTuple

import gymnasium as gym
import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from fedrac.envs.robots import mujoco_library
from fedrac.models.kernel.compiling import this_machine
from fedrac.models.policy import Policy
from fedrac.rollouts.actors import actor_kernel
from fedrac.rollouts.describe import describe
from fedrac.rollouts.trajectory import BadStep, Episode, Rollout, Trajectory

WHOLE = ir.IntType(64)
FLOAT = ir.FloatType()
DOUBLE = ir.DoubleType()
POINTER = ir.PointerType()
VOID = ir.VoidType()


EPISODE_STEPS = 1000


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
    raw_actions: Any
    states: Any


class Loop:
    """A state is the positions and then the speeds. The policy sees all of it but the first."""

    def __init__(self, robot: Any, policy: Policy, sight: np.ndarray, bounds: Any) -> None:
        """Compile a loop that stops at a state outside `bounds`: (low, high) for each number."""
        model = robot.model
        data = robot.data
        centred, self._actor, outputs = actor_kernel(policy, sight, 1)
        self._data = data
        self._mean = policy.normalise.mean.astype(np.float64)
        callees = _address(self._actor.func), _address(mujoco_library().mj_step)
        self._run = _compiled(callees, model.nq, model.nv, model.nu, robot.frame_skip, bounds)
        arrays = data.qpos, data.qvel, data.ctrl, self._mean, centred, outputs
        self._fixed = model._address, data._address, *(array.ctypes.data for array in arrays)

    def __call__(self, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the states from the present one on, and the raw actions between them."""
        raw_actions = np.array(noise, np.float32, order="C")
        first = [*self._data.qpos, *self._data.qvel]
        states = np.empty((len(raw_actions) + 1, len(first)))
        states[0], places = first, (raw_actions.ctypes.data, states.ctypes.data)
        taken = self._run(*self._fixed, *places, *self._actor.args, len(raw_actions))
        return states[: taken + 1], raw_actions[:taken]


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


@lru_cache(maxsize=64)
def _compiled(callees: tuple[int, int], *robot: Any) -> Any:
    module = ir.Module()
    pointers = len(Addresses._fields) + 4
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
    code = ir.IRBuilder(entry)
    module = function.module
    actor = _declared(module, "actor", 4, 2)
    mj_step = _declared(module, "mj_step", 2, 0)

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
        draw = code.fadd(read(FLOAT, at.raw_actions, i, step, nu), read(FLOAT, at.outputs, i))
        code.store(draw, place(FLOAT, at.raw_actions, i, step, nu))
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


class Rules(NamedTuple):
    """A walker is paid for its speed along x, and charged for its effort."""

    effort_cost: float
    top_seen_speed: float = np.inf
    upright: tuple[tuple[float, float], ...] = ()  # bounds. It is paid 1 for each step within them


# Of its x, its height, its angle, and its other joints and speeds
HOPPER_UPRIGHT = ((-np.inf, np.inf), (0.7, np.inf), (-0.2, 0.2), *[(-100, 100)] * 9)
RULES = {"Hopper-v5": Rules(0.001, 10, HOPPER_UPRIGHT), "HalfCheetah-v5": Rules(0.1)}


class Walker:
    """A Simulator for Gymnasium's Hopper and Half Cheetah, which steps MuJoCo without Python."""

    def __init__(self, env: gym.Env, rules: Rules) -> None:
        self.env = env
        self.rules = rules
        self.spaces = describe(env)
        robot: Any = env.unwrapped
        self._robot = robot
        self._sight = np.full(self.spaces.observation_size, np.inf, np.float32)
        self._sight[-robot.model.nv :] = rules.top_seen_speed
        self._age: int | None = None  # None until the first reset
        self._total = 0.0

    def collect(self, policy: Policy, noise: np.ndarray, seed: int) -> Rollout:
        """Take a step for each row of `noise`. A second call carries on where the first stopped."""
        loop = Loop(self._robot, policy, self._sight, self.rules.upright)
        stretches = []
        episodes = []
        if self._age is None:
            self._reset(seed)
        while len(noise):
            stretches.append(steps := self._walk(loop, noise))
            noise = noise[len(steps.rewards) :]
            if steps.terminated[-1] or steps.truncated[-1]:
                episodes.append(Episode(self._total, {}, self._age, bool(steps.terminated[-1])))
                self._reset()
        return Rollout(Trajectory.joined(stretches), episodes)

    def play(
        self, policy: Policy, seed: int, max_steps: int, rng: np.random.Generator | None
    ) -> Episode:
        shape = min(max_steps, EPISODE_STEPS), self.spaces.actions.outputs
        noise = policy.noise(rng, shape[0]) if rng else np.zeros(shape, np.float32)
        self._reset(seed)
        steps = self._walk(Loop(self._robot, policy, self._sight, self.rules.upright), noise)
        fell = bool(steps.terminated[-1])
        ended = fell or steps.truncated[-1]
        return Episode(self._total, {} if ended else {"cut": 1}, self._age, fell)

    def close(self) -> None:
        self.env.close()

    def _reset(self, seed: int | None = None) -> None:
        self.env.reset(seed=seed)
        self._age = 0
        self._total = 0.0

    def _walk(self, loop: Loop, noise: np.ndarray) -> Trajectory:
        """Return the steps until the episode or the noise ends."""
        assert self._age is not None
        robot = self._robot
        rules = self.rules
        states, raw_actions = loop(noise[: EPISODE_STEPS - self._age])
        if not np.isfinite(states).all():
            raise BadStep("The robot's state holds NaN or infinity.")
        seen = states[:, 1:].astype(np.float32).clip(-self._sight, self._sight)
        last = zip(states[-1].tolist(), rules.upright, strict=False)
        fell = not all(low < number < high for number, (low, high) in last)
        terminated, truncated = np.zeros((2, len(raw_actions)), bool)
        self._age += len(raw_actions)
        terminated[-1] = fell
        truncated[-1] = self._age == EPISODE_STEPS
        efforts = np.square(raw_actions.clip(-1, 1)).sum(1)
        upright = bool(rules.upright) & ~terminated
        rewards = np.diff(states[:, 0]) / robot.dt - rules.effort_cost * efforts + upright
        self._total += float(rewards.sum())
        return Trajectory(seen[:-1], raw_actions, rewards, seen[1:], terminated, truncated)
