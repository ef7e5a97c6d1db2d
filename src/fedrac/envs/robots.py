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
from gymnasium.envs.registration import EnvSpec, load_env_creator

from fedrac.core.errors import BadInput, nearest

STOCK_MODEL_WARNING = "is deprecated"  # about Gymnasium's own files: nothing a user can mend
EDITS = ("geom.NAME.size", "geom.NAME.friction", "geom.NAME.mass", "body.NAME.mass", "gravity")


def edited_robot(spec: EnvSpec, edits: dict[str, Any]) -> EnvSpec:
    """`spec`, with its model changed by `edits`, whose keys have the forms in EDITS."""
    mujoco.set_mju_user_warning(_warn_once)
    profiler_clock().value = None
    entry = spec.entry_point
    stock: Any = load_env_creator(entry) if isinstance(entry, str) else entry

    class Robot(stock):
        def _initialize_simulation(self) -> tuple[Any, Any]:
            model = copy.copy(compile_model(self.fullpath, json.dumps(edits)))
            screen = model.vis.global_
            screen.offwidth = max(screen.offwidth, self.width)
            screen.offheight = max(screen.offheight, self.height)
            return model, mujoco.MjData(model)

    return dataclasses.replace(spec, entry_point=Robot)


def is_edit(key: str) -> bool:
    return "." in key or key == "gravity"


@functools.cache
def profiler_clock() -> ctypes.c_void_p:
    """MuJoCo's `mjcb_time`. Clearing it saves a quarter of `mj_step`, and changes no result.

    The Python bindings always set it, and MuJoCo then reads the clock hundreds of times in a
    step, for a profiler that nobody looks at. Their own `set_mjcb_time(None)` leaves it set.
    """
    for library in Path(mujoco.__file__).parent.glob("libmujoco.*"):
        with suppress(OSError, ValueError):
            return ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "mjcb_time")
    return ctypes.c_void_p()  # another build of MuJoCo, which keeps its clock


@functools.lru_cache(maxsize=128)
def compile_model(path: str, edits_json: str) -> Any:
    """Edit the source and compile: on a compiled model, a new size leaves the inertia stale."""
    source = mujoco.MjSpec.from_file(path)
    for texture in source.textures:
        _shrink(texture)
    body_masses: dict[str, float] = {}
    for key, value in json.loads(edits_json).items():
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
        raise BadInput(f"MuJoCo cannot compile the model with {edits_json}: {error}") from error


def _with_masses(model: Any, masses: dict[str, float]) -> Any:
    """After compiling, because some models rescale their total mass as they compile."""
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
    """Also keeps MuJoCo from writing MUJOCO_LOG.TXT into the working directory."""
    if STOCK_MODEL_WARNING not in message:
        print(f"MuJoCo: {message}", file=sys.stderr)
