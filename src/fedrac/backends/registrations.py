"""Carry to workers the ids that the user's program gave to `gymnasium.register`."""

import pickle
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from fedrac.backends.pool import pickled
from fedrac.config import Config

Built = TypeVar("Built")


def users_specs(configs: Iterable[Config]) -> list[Any]:
    """Those that the settings name, or all of them for a callable, which may make any."""
    envs = [config.population.env for config in configs]
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    wanted = (spec for name, spec in registry.items() if name in envs or any(map(callable, envs)))
    return [spec for spec in wanted if not str(spec.entry_point).startswith("gymnasium.")]


def with_users_ids(build: Callable[..., Built], configs: Iterable[Config]) -> Callable[..., Built]:
    """`build`, for a fresh process, which must first learn the ids."""
    return partial(_register_and_build, list(map(pickled, users_specs(configs))), build)


def _register_and_build(specs: list[bytes], build: Callable[..., Built], *arguments: Any) -> Built:
    import gymnasium

    for packed in specs:
        with suppress(ImportError):  # a package that this machine lacks, and the run may not need
            spec = pickle.loads(packed)
            gymnasium.registry[spec.id] = spec
    return build(*arguments)
