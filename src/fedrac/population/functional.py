"""Make a Gymnasium environment of one that is written in JAX: a FuncEnv, or one of gymnax's."""

import dataclasses
import inspect
from collections.abc import Callable
from functools import lru_cache
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np

from fedrac.core.errors import BadInput, nearest
from fedrac.core.plugins import blaming
from fedrac.population.params import Params

FUNC_ENV = "gymnasium.experimental.functional.FuncEnv"
GYMNAX = "gymnax.environments.environment.Environment"
LIMIT = "max_episode_steps"


def is_functional(kind: Any) -> bool:
    return isinstance(kind, type) and not _lineage(kind).isdisjoint([FUNC_ENV, GYMNAX])


@lru_cache(maxsize=64)
def creator_of(kind: type) -> Callable[..., gym.Env]:
    """An argument goes to the class if it names it, else to its params, else to an attribute."""
    parameters = inspect.signature(kind).parameters.values()
    own = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]

    def create(render_mode: str | None = None, **arguments: Any) -> gym.Env:
        env = kind(**{name: arguments.pop(name) for name in own if name in arguments})
        params = _default_params(env)
        fields = _fields(params)
        constants = [n for n in dir(env) if n[0] != "_" and _is_constant(env, n)] + [LIMIT]
        if unknown := sorted(arguments.keys() - {*fields, *constants}):
            hint = nearest(unknown[0], [*own, *fields, *constants])
            raise BadInput(f"The environment has no argument '{unknown[0]}'. {hint}")
        changes = {k: _as(fields[k], arguments.pop(k)) for k in fields if k in arguments}
        vars(env).update({k: _as(getattr(env, k, None), x) for k, x in arguments.items()})
        return as_gymnasium((env, _changed(params, changes)), render_mode)

    create.__name__ = kind.__name__
    return create


def as_gymnasium(made: Any, render_mode: str | None = None) -> Any:
    """Of such an environment, or a pair of one and its params. Anything else stays as it is."""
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

    params, limit = made[1] if is_pair else _default_params(env), getattr(env, LIMIT, None)
    with blaming(f"{type(env).__name__}, compiled by JAX,"):
        if FUNC_ENV in _lineage(type(env)):
            return JaxEnv(FuncEnvRules(env, params, limit), render_mode)
        if type(env).step.__module__ != GYMNAX.rpartition(".")[0]:
            raise TypeError("fedrac calls step_env() and reset_env(), so its step() would be lost.")
        limits = [int(n) for n in (limit, getattr(params, "max_steps_in_episode", None)) if n]
        return JaxEnv(GymnaxRules(env, params, min(limits, default=None)))


def _lineage(kind: type) -> set[str]:
    """By name, so that neither library is imported for another environment's sake."""
    return {f"{base.__module__}.{base.__name__}" for base in kind.__mro__}


def _default_params(env: Any) -> Any:
    """A FuncEnv's __init__ sets them, if it calls its base's."""
    return env.default_params if hasattr(env, "default_params") else env.get_default_params()


def _is_constant(env: Any, name: str) -> bool:
    return isinstance(inspect.getattr_static(env, name), Real | str)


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
    """A file's 10 for a float is 10.0, and its list for an array is an array."""
    if isinstance(default, float) and type(value) is int:
        return float(value)
    is_array = hasattr(default, "dtype") and isinstance(value, list)
    return np.array(value, default.dtype) if is_array else value
