"""Make a Gymnasium environment of one that is written in JAX: a FuncEnv, or one of gymnax's."""

import dataclasses
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from inspect import Parameter
from keyword import iskeyword
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np

from fedrac.core.errors import BadInput, nearest
from fedrac.population.clients import Params

FUNC_ENV = "gymnasium.experimental.functional.FuncEnv"
GYMNAX = "gymnax.environments.environment.Environment"
LIMIT = "max_episode_steps"


def is_functional(kind: Any) -> bool:
    return isinstance(kind, type) and not _lineage(kind).isdisjoint([FUNC_ENV, GYMNAX])


@lru_cache(maxsize=64)
def creator_of(kind: type) -> Callable[..., gym.Env]:
    """Return a function that makes a Gymnasium environment of a class that is written in JAX.

    An argument goes to the class if it names it, else to its params, else to a constant.
    """
    parameters = inspect.signature(kind).parameters.values()
    own = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_others = any(p.kind is p.VAR_KEYWORD for p in parameters)
    constants = {LIMIT: None} | _constants(kind)
    usual = _usual_fields(kind)

    def create(render_mode: str | None = None, **arguments: Any) -> gym.Env:
        others = arguments.keys() - {*constants, *(usual or ())} if takes_others else ()
        given = {name: arguments.pop(name) for name in [*own, *others] if name in arguments}
        changed = {k: _as(constants[k], x) for k, x in arguments.items() if k in constants}
        env = _made(kind, given, changed)
        fields = _fields(params := _default_params(env))
        if unknown := sorted(arguments.keys() - {*fields, *constants}):
            hint = nearest(unknown[0], [*own, *fields, *constants])
            raise BadInput(f"The environment has no argument '{unknown[0]}'. {hint}")
        changes = {k: _as(fields[k], x) for k, x in arguments.items() if k in fields}
        return as_gymnasium((env, _changed(params, changes)), render_mode)

    create.__name__ = kind.__name__
    defaults = {"render_mode": None} | constants | (usual or {})
    create.__signature__ = _signature(own, defaults, takes_others or usual is None)  # type: ignore[attr-defined]
    return create


def _made(kind: type, arguments: Params, constants: Params) -> Any:
    """Make an instance with its constants set before __init__ too, which may derive others."""
    env: Any = object.__new__(kind)
    vars(env).update(constants)
    env.__init__(**arguments)
    vars(env).update(constants)
    return env


def _usual_fields(kind: type) -> Params | None:
    """Return the fields of its params, or None if it cannot be made without arguments."""
    with suppress(Exception):
        return _fields(_default_params(kind()))
    return None


def _signature(own: dict[str, Parameter], defaults: Params, is_open: bool) -> inspect.Signature:
    """Return a signature, so that tables see these arguments as they see any environment's."""
    names = (name for name in defaults if str(name).isidentifier() and not iskeyword(name))
    added = {
        name: Parameter(name, Parameter.KEYWORD_ONLY, default=defaults[name]) for name in names
    }
    named = added | {name: p.replace(kind=p.KEYWORD_ONLY) for name, p in own.items()}
    others = [Parameter("_others", Parameter.VAR_KEYWORD)] if is_open else []
    return inspect.Signature([*named.values(), *others])


def as_gymnasium(made: Any, render_mode: str | None = None) -> Any:
    """Wrap an environment in JAX, or a pair of one and its params. Others stay as they are."""
    is_pair = isinstance(made, tuple) and len(made) == 2
    env = made[0] if is_pair else made
    if not is_functional(type(env)):
        if any(name.startswith("gymnax.wrappers.purerl") for name in _lineage(type(env))):
            raise BadInput(
                f"population.env gave gymnax's {type(env).__name__}. Return the environment "
                "inside it: fedrac flattens observations and logs episodes itself."
            )
        return made
    from fedrac.envs.functional.env import JaxEnv
    from fedrac.envs.functional.rules import FuncEnvRules, GymnaxRules

    params = made[1] if is_pair else _default_params(env)
    limit = _limit_of(env)
    if FUNC_ENV in _lineage(type(env)):
        return JaxEnv(FuncEnvRules(env, params, limit), render_mode)
    _check_overrides(type(env))
    limits = [int(n) for n in (limit, getattr(params, "max_steps_in_episode", None)) if n]
    return JaxEnv(GymnaxRules(env, params, min(limits, default=None)))


def _limit_of(env: Any) -> int | None:
    limit: Any = getattr(env, LIMIT, None)
    if limit is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if limit == int(limit) > 0:
            return int(limit)
    raise BadInput(f"{LIMIT} is {limit!r:.80}, but it should be a whole number above 0.")


def _check_overrides(kind: type) -> None:
    for name in ("reset", "step", "is_truncated"):
        owner = next((base for base in kind.__mro__ if name in vars(base)), None)
        if owner and f"{owner.__module__}.{owner.__name__}" != GYMNAX:
            raise BadInput(
                f"{kind.__name__} has its own {name}(), which would be lost: fedrac calls "
                "reset_env() and step_env(), and ends an episode at max_steps_in_episode."
            )


def _lineage(kind: type) -> set[str]:
    """Return the names of a class's bases, so that neither library has to be imported."""
    return {f"{base.__module__}.{base.__name__}" for base in kind.__mro__}


def _default_params(env: Any) -> Any:
    """Return an environment's params. A FuncEnv's __init__ sets them, if it calls its base's."""
    return env.default_params if hasattr(env, "default_params") else env.get_default_params()


def _constants(kind: type) -> Params:
    """Return a class's own constants. What __init__ sets may have others derived from it."""
    members = {name: inspect.getattr_static(kind, name) for name in dir(kind) if name[0] != "_"}
    return {k: x for k, x in members.items() if isinstance(x, Real | str) or hasattr(x, "dtype")}


def _fields(params: Any) -> Params:
    if dataclasses.is_dataclass(params):
        return {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    return dict(params) if isinstance(params, dict) else getattr(params, "_asdict", dict)()


def _changed(params: Any, changes: Params) -> Any:
    if not changes:
        return params
    if isinstance(params, dict):
        return params | changes
    is_tuple = isinstance(params, tuple)
    return params._replace(**changes) if is_tuple else dataclasses.replace(params, **changes)


def _as(default: Any, value: Any) -> Any:
    """Convert a file's 10 to 10.0 if `default` is a float, and its list if that is an array."""
    if isinstance(default, float) and type(value) is int:
        return float(value)
    is_array = hasattr(default, "dtype") and isinstance(value, list)
    return np.array(value, default.dtype) if is_array else value
