"""Carry to workers the ids that the user's program gave to `gymnasium.register`."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from fedrac.config import Config

Built = TypeVar("Built")


def users_specs(configs: Iterable[Config]) -> list[Any]:
    """Return the registered ids that the settings name, or all of them for a callable.

    Gymnasium's own go too: the program may have registered one again, with other arguments.
    """
    envs = [config.population.env for config in configs]
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    return [spec for name, spec in registry.items() if name in envs or any(map(callable, envs))]


def with_users_ids(build: Callable[..., Built], configs: Iterable[Config]) -> Callable[..., Built]:
    """Return `build` for a fresh process, in which it first registers the user's ids."""
    return partial(_register_and_build, list(map(_by_name, users_specs(configs))), build)


def _by_name(spec: Any) -> Any:
    """Name an id's entry point, so that a worker imports it only if it makes that id."""
    entry = spec.entry_point
    module = getattr(entry, "__module__", "")
    name = getattr(entry, "__name__", "")
    if name and module != "__main__" and getattr(sys.modules.get(module), name, None) is entry:
        return replace(spec, entry_point=f"{module}:{name}")
    return spec


def _register_and_build(specs: list[Any], build: Callable[..., Built], *arguments: Any) -> Built:
    import gymnasium

    gymnasium.registry.update({spec.id: spec for spec in specs})
    return build(*arguments)
