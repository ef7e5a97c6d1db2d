"""Make a client's Gymnasium environment from `population.env` and its arguments."""

import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from contextvars import ContextVar
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeGuard

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from fedrac.config import Config
from fedrac.config.sources import UNNAMED
from fedrac.core.errors import BadInput, import_extra, nearest
from fedrac.core.plugins import blaming, load_callable, load_module
from fedrac.population.clients import Params
from fedrac.population.functional import as_gymnasium, creator_of, is_functional

# The working directory when the present task began.
_home: ContextVar[Path | None] = ContextVar("home", default=None)


MAKE_ARGUMENTS = ["max_episode_steps"]  # taken by gymnasium.make, not by the environment


@contextmanager
def returning_home() -> Iterator[None]:
    """Run a task, and undo any change of the working directory that it makes."""
    token = _home.set(Path.cwd())
    try:
        yield
    finally:
        go_home()
        _home.reset(token)


def go_home() -> None:
    """Move to the directory in which the present task began. Outside a task, do nothing."""
    if home := _home.get():
        os.chdir(home)


def visiting_home() -> "chdir[Path]":
    """Return a context that runs in that directory, and then moves back to the simulator's."""
    return chdir(_home.get() or Path())


def find_creator(config: Config) -> EnvSpec | Callable[..., Any]:
    named = _named(config)
    return creator_of(named) if is_functional(named) else named


def _named(config: Config) -> Any:
    name = config.population.env
    if name is None:
        raise BadInput('population.env is missing. Give a Gymnasium id or "module:callable".')
    if name == UNNAMED:
        raise BadInput(
            "This run's environment was a Python object, which no file holds. In Python, pass it "
            "again: fedrac.resume(folder, env=…) or fedrac.evaluate(folder, env=…)."
        )
    if callable(name):
        return name
    module, _, last = name.rpartition(":")
    if module and not re.search(r"-v\d+$", last):
        return load_callable(name, config.import_path)
    if module:  # Gymnasium's own form: the import registers the id
        load_module(module, config.import_path)
    if last not in gym.registry:
        hint = nearest(last, gym.registry).partition("Choose")[0]
        raise BadInput(
            f"population.env: Gymnasium has no environment '{last}'. "
            f"{hint or 'For your own, write module:callable.'}"
        )
    return gym.registry[last]


def make_env(
    config: Config, arguments: Params, on_bare: Callable[[gym.Env], None] | None = None
) -> gym.Env:
    """Make the environment, with `population.wrappers` round it, the first innermost.

    Args:
        config: The run's settings.
        arguments: The environment's own.
        on_bare: Called with the environment, before any wrapper is put round it.
    """
    wrappers = find_wrappers(config)
    go_home()
    env = _make_bare(config, arguments)
    try:
        if on_bare:
            on_bare(env)
        for wrapper, table in zip(wrappers, config.population.wrappers, strict=True):
            env = _wrapped(env, wrapper, **deepcopy(table))
    except BadInput:
        with suppress(Exception):
            env.close()
        raise
    return env


def find_wrappers(config: Config) -> list[Callable[..., gym.Env]]:
    return [load_callable(name, config.import_path) for name in config.population.wrapper_names]


def _wrapped(env: gym.Env, wrapper: Callable[..., Any], /, name: str, **arguments: Any) -> gym.Env:
    with blaming(f"The wrapper {name}"), visiting_home():
        wrapped: gym.Env = wrapper(env, **_as_annotated(wrapper, arguments))
    if not hasattr(wrapped, "step"):
        raise BadInput(f"The wrapper {name} returned {wrapped!r:.80}, not an environment.")
    return wrapped


def _as_annotated(wrapper: Callable[..., Any], arguments: Params) -> Params:
    """TOML has only lists, and Gymnasium's wrappers insist on tuples and arrays."""
    typed = dict(arguments)
    with suppress(ValueError):  # a compiled callable may have no signature
        for name, parameter in inspect.signature(wrapper).parameters.items():
            kinds = re.findall(r"list|tuple|ndarray", str(parameter.annotation).lower())
            if isinstance(arguments.get(name), list) and kinds and kinds[0] != "list":
                typed[name] = (tuple if kinds[0] == "tuple" else np.array)(arguments[name])
    return typed


def _make_bare(config: Config, arguments: Params) -> gym.Env:
    creator = find_creator(config)
    if _is_mujoco(creator):
        from fedrac.envs.robots import edited_robot, is_edit

        own, _ = _keywords(_entry_point(creator))  # a robot may take `gravity` itself
        edits = {k: x for k, x in arguments.items() if is_edit(k) and k not in own}
        creator = edited_robot(creator, edits, config.population.fast_paths)
        arguments = {k: x for k, x in arguments.items() if k not in edits}
    known, takes_others = argument_names(config)
    if not takes_others and (unknown := sorted(arguments.keys() - known)):
        hint = nearest(unknown[0], known) if known else "It takes none."
        raise BadInput(f"The environment has no argument '{unknown[0]}'. {hint}")
    if isinstance(creator, EnvSpec):
        return _make_registered(creator, arguments)
    return as_gymnasium(creator(**arguments))


def _make_registered(spec: EnvSpec, arguments: Params) -> gym.Env:
    try:
        with warnings.catch_warnings():  # an environment is made for every task
            warnings.simplefilter("ignore", DeprecationWarning)
            return gym.make(spec, disable_env_checker=True, **arguments)
    except gym.error.DependencyNotInstalled as error:
        raise BadInput(f"{spec.id}: {error}") from error


def argument_names(config: Config) -> tuple[list[str], bool]:
    """Return the keyword arguments that the environment names, and whether it takes others."""
    creator = find_creator(config)
    extra = []
    if isinstance(creator, EnvSpec):
        extra = MAKE_ARGUMENTS + ["gravity"] * _is_mujoco(creator)
        creator = _entry_point(creator)
    named, takes_others = _keywords(creator)
    return named + extra, takes_others


def _keywords(creator: Callable[..., Any]) -> tuple[list[str], bool]:
    """Read a creator's keywords. A class's are cached, as one is made for every task."""
    is_plain = inspect.isclass(creator) or inspect.isfunction(creator)
    return (_read_keywords if is_plain else _read_keywords.__wrapped__)(creator)


@lru_cache(maxsize=64)
def _read_keywords(creator: Any) -> tuple[list[str], bool]:
    try:
        parameters = inspect.signature(creator).parameters.values()
    except (TypeError, ValueError):
        return [], True
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)


def _entry_point(spec: EnvSpec) -> Any:
    try:
        entry = spec.entry_point
        return load_env_creator(entry) if isinstance(entry, str) else entry
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        if "mujoco" in str(spec.entry_point):
            import_extra("mujoco", "mujoco")
        raise BadInput(f"{spec.id}: {error}") from error


def _is_mujoco(creator: object) -> TypeGuard[EnvSpec]:
    if not isinstance(creator, EnvSpec):
        return False
    return any(
        base.__name__ == "MujocoEnv" for base in getattr(_entry_point(creator), "__mro__", ())
    )
