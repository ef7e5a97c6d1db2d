"""Gymnasium's MuJoCo robots, with a model of their own for each client."""

import copy
import ctypes
import dataclasses
import fnmatch
import functools
import json
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from gymnasium.envs.mujoco import mujoco_env
from gymnasium.envs.mujoco.mujoco_env import MujocoEnv
from gymnasium.envs.registration import EnvSpec, load_env_creator

from fedrac.core.errors import BadInput, nearest
from fedrac.envs.stock import is_unchanged

STOCK_MODELS = Path(mujoco_env.__file__).parent / "assets"
STOCK_MODEL_WARNING = "is deprecated"  # about Gymnasium's own files: nothing a user can mend
EDITS = ("geom.NAME.size", "geom.NAME.friction", "geom.NAME.mass", "body.NAME.mass", "gravity")


def edited_robot(spec: EnvSpec, edits: dict[str, Any], fast: bool) -> EnvSpec:
    """Return `spec` with its model changed by `edits`, whose keys have the forms in EDITS.

    With `fast`, Gymnasium's own robots share their compiled models. Any other robot loads its
    own each time, and whatever its class then does to the model, it does after the edits.
    """
    mujoco.set_mju_user_warning(_warn_once)
    if fast:
        profiler_clock().value = None
    entry = spec.entry_point
    robot: Any = load_env_creator(entry) if isinstance(entry, str) else entry
    shares = fast and is_unchanged(robot) and not spec.additional_wrappers
    if not (edits or shares):
        return spec
    if not issubclass(robot, MujocoEnv):
        raise _cannot_edit(spec, edits)

    class Editing(MujocoEnv):
        def _initialize_simulation(self) -> tuple[Any, Any]:
            self._is_edited = True
            if shares and Path(self.fullpath).parent == STOCK_MODELS:
                source = Path(self.fullpath).read_bytes()
                model = copy.copy(_stock_model(self.fullpath, source, json.dumps(edits)))
            elif edits:
                model = _compiled(mujoco.MjSpec.from_file(self.fullpath), edits)
            else:
                return super()._initialize_simulation()
            screen = model.vis.global_
            screen.offwidth = max(screen.offwidth, self.width)
            screen.offheight = max(screen.offheight, self.height)
            return model, mujoco.MjData(model)

    class Robot(robot, Editing):  # in this order, Editing stands just above MujocoEnv
        def __init__(self, *arguments: Any, **named: Any) -> None:
            super().__init__(*arguments, **named)
            if not hasattr(self, "_is_edited"):
                raise _cannot_edit(spec, edits)

    return dataclasses.replace(spec, entry_point=Robot)


def _cannot_edit(spec: EnvSpec, edits: dict[str, Any]) -> BadInput:
    return BadInput(
        f"{spec.id} builds its MuJoCo model in a way of its own, so '{next(iter(edits))}' cannot "
        "reach it. Give the environment an argument for that, or have its "
        "_initialize_simulation start from super()._initialize_simulation()."
    )


def is_edit(key: str) -> bool:
    return "." in key or key == "gravity"


@functools.cache
def profiler_clock() -> ctypes.c_void_p:
    """MuJoCo's `mjcb_time`. Clearing it saves a quarter of `mj_step`, and changes no result.

    The Python bindings always set it, and MuJoCo then reads the clock hundreds of times in a
    step, for a profiler that nobody looks at. Their own `set_mjcb_time(None)` leaves it set.
    """
    with suppress(AttributeError, ValueError):
        return ctypes.c_void_p.in_dll(mujoco_library(), "mjcb_time")
    return ctypes.c_void_p()  # another build of MuJoCo, which keeps its clock


@functools.cache
def mujoco_library() -> Any:
    """Return the C library beneath the Python bindings, or None if it is elsewhere."""
    found = next(Path(mujoco.__file__).parent.glob("libmujoco.*"), None)
    return found and ctypes.CDLL(str(found))


@functools.lru_cache(maxsize=128)
def _stock_model(path: str, content: bytes, edits_json: str) -> Any:
    """Return an edited model. `content` keys the cache, as some programs rewrite the file."""
    source = mujoco.MjSpec.from_file(path)
    for texture in source.textures:
        _shrink(texture)
    return _compiled(source, json.loads(edits_json))


def _compiled(source: Any, edits: dict[str, Any]) -> Any:
    """Edit the source and compile: on a compiled model, a new size leaves the inertia stale."""
    body_masses: dict[str, float] = {}
    for key, value in edits.items():
        numbers = _numbers(key, value)
        match key.split("."):
            case ["gravity"]:
                source.option.gravity = numbers if len(numbers) == 3 else [0, 0, -abs(numbers[0])]
            case ["geom", names, "size" | "friction" as field]:
                for geom in _named(source.geoms, names, key):
                    getattr(geom, field)[: len(numbers)] = numbers
            case ["geom", names, "mass"]:
                for geom in _named(source.geoms, names, key):
                    geom.mass = numbers[0]
            case ["body", names, "mass"]:
                body_masses |= {b.name: numbers[0] for b in _named(source.bodies[1:], names, key)}
            case _:
                raise BadInput(f"'{key}' is not a part of a model. Use one of: {', '.join(EDITS)}.")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", f".*{STOCK_MODEL_WARNING}")
            return _with_masses(source.compile(), body_masses)
    except ValueError as error:
        raise BadInput(f"MuJoCo cannot compile the model with {edits}: {error}") from error


def _with_masses(model: Any, masses: dict[str, float]) -> Any:
    """Set the masses of a compiled model, as some models rescale them while they compile."""
    for name, mass in masses.items():
        body = model.body(name)
        if not body.mass[0]:
            raise ValueError(f"body '{name}' has no mass to change")
        body.inertia[:] *= mass / body.mass[0]
        body.mass[:] = mass
    if masses:
        mujoco.mj_setConst(model, mujoco.MjData(model))
    return model


def _shrink(texture: Any) -> None:
    """Stock models paint a plain colour on a 1,278-pixel cube: 30 MB for every client."""
    if texture.builtin == mujoco.mjtBuiltin.mjBUILTIN_FLAT and texture.width > 127:
        texture.width = texture.height = 127


def _named(parts: list[Any], names: str, key: str) -> list[Any]:
    """Names are joined by +, and may hold *."""
    by_name = {part.name: part for part in parts if part.name}
    found = []
    for pattern in names.split("+"):
        if not (matches := fnmatch.filter(by_name, pattern)):
            raise BadInput(f"{key}: the model has no '{pattern}'. {nearest(pattern, by_name)}")
        found += [by_name[name] for name in matches]
    return found


def _numbers(key: str, value: Any) -> list[float]:
    numbers = value if isinstance(value, list) else [value]
    lengths = (1,) if key.endswith("mass") else (1, 3) if key == "gravity" else (1, 2, 3)
    if len(numbers) not in lengths or any(type(x) not in (int, float) for x in numbers):
        raise BadInput(f"{key} is {value!r}. It takes a number, or a list of length {lengths}.")
    if key != "gravity" and (np.min(numbers) < 0 or (numbers[0] == 0 and "friction" not in key)):
        raise BadInput(f"{key} is {value!r}, but it should be above 0.")
    return numbers


@functools.lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    """Print a warning of MuJoCo's, which would else go to a file in the working directory."""
    if STOCK_MODEL_WARNING not in message:
        print(f"MuJoCo: {message}", file=sys.stderr)
