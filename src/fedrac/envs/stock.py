"""Tell Gymnasium's own environments from those that a user has changed, which get no fast path."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from fedrac.core.plugins import PACKAGE

HOMES = (f"{Path(gym.__file__).parent}/", f"{PACKAGE}/")
MAKES_WRAPPERS = (TimeLimit, OrderEnforcing, PassiveEnvChecker)


def is_stock(spec: object, entry_point: str, episode_steps: int) -> bool:
    """Return whether `spec` makes Gymnasium's `entry_point`, with only this time limit."""
    return (
        isinstance(spec, EnvSpec)
        and (spec.entry_point, spec.max_episode_steps) == (entry_point, episode_steps)
        and not (spec.kwargs or spec.additional_wrappers)
        and is_unchanged(load_env_creator(entry_point))
    )


def unwrapped_limit(env: Any) -> tuple[Any, int | None]:
    """Return what lies under the wrappers that `gymnasium.make` adds, and their time limit."""
    limits = []
    while type(env) in MAKES_WRAPPERS and is_unchanged(env, ("reset", "step")):
        limits += [env._max_episode_steps] if isinstance(env, TimeLimit) else []
        env = env.env
    return env, min(limits, default=None)


def is_unchanged(kind: Any, methods: Iterable[str] | None = None) -> bool:
    """Return whether the `methods` of `kind`, or all of them, are Gymnasium's or fedrac's."""
    members = (inspect.getattr_static(kind, name, None) for name in methods or _own_names(kind))
    functions = (getattr(member, "fget", member) for member in members)
    return all(
        hasattr(function, "__code__") and function.__code__.co_filename.startswith(HOMES)
        for function in functions
        if callable(function)
    )


def _own_names(kind: type) -> list[str]:
    return ["__init__", *(name for name in dir(kind) if not name.startswith("__"))]
