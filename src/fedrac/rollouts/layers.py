"""Look inside an environment and its wrappers, without running them."""

import hashlib
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, SimpleNamespace
from typing import Any

import cloudpickle
import gymnasium as gym

MOST_LAYERS = 100


def layers(env: Any) -> list[Any]:
    """`env`, and every environment that it wraps or holds, outermost first."""
    found = [env]
    for layer in found:
        for held in held_environments(layer):
            if len(found) < MOST_LAYERS and not any(held is each for each in found):
                found.append(held)
    return found


def held_environments(layer: Any) -> list[Any]:
    """Return the environments that are attributes of `layer`."""
    kinds = gym.Env | gym.vector.VectorEnv
    return [x for x in attributes_of(layer).values() if isinstance(x, kinds) or _is_vec_env(x)]


def wrappers_of(env: Any) -> list[gym.Wrapper]:
    """Return `env` and the wrappers inside it, outermost first, without the innermost one."""
    found = []
    while isinstance(env, gym.Wrapper):
        found.append(env)
        env = env.env
    return found


def time_limit(env: Any) -> int | None:
    timers = [layer for layer in layers(env) if isinstance(layer, gym.wrappers.TimeLimit)]
    return min((timer._max_episode_steps for timer in timers), default=None)


def is_one_per_process(env: Any) -> bool:
    return any((getattr(x, "metadata", None) or {}).get("one_per_process") for x in layers(env))


def has_users_code(env: Any) -> bool:
    """Whether any layer, or any layer's pure functions, is neither Gymnasium's nor fedrac's."""
    parts = layers(env)
    parts += [layer.rules.env for layer in parts if type(layer).__name__ == "JaxEnv"]
    parts += [layer.func_env for layer in parts if "func_env" in attributes_of(layer)]
    return not all(type(part).__module__.startswith(("gymnasium.", "fedrac.")) for part in parts)


def compiling_warnings(env: Any) -> tuple[str, ...]:
    """For an environment of pure functions that JAX could not trace."""
    causes = (attributes_of(layer).get("why_not_compiled") for layer in layers(env))
    return tuple(
        f"JAX cannot compile its functions, so they are called step by step, which is slow. {cause}"
        for cause in causes
        if cause
    )


def remembers_by_design(env: Any) -> bool:
    """Whether it has a Box2D world, which orders its contacts by those of earlier episodes."""
    held = (value for layer in layers(env) for value in attributes_of(layer).values())
    return any(type(value).__name__ == "b2World" for value in held)


def used_state(env: Any) -> dict[tuple[int, str], bytes]:
    """A digest of each attribute that a layer's methods mention, by (depth, name)."""
    digests = {}
    for depth, layer in enumerate(stack := layers(env)):
        mentioned = set(_mentioned(type(layer))) - {"spec"}  # which records every argument
        for name, value in attributes_of(layer).items():
            if name in mentioned and not any(value is each for each in stack):
                with suppress(Exception):  # such as a socket, of which nothing can be told
                    digests[depth, name] = _digest(value)
    return digests


def attributes_of(layer: Any) -> dict[str, Any]:
    return getattr(layer, "__dict__", {})


def _is_vec_env(value: Any) -> bool:
    return hasattr(type(value), "step_wait")  # as Stable-Baselines3's have


def _mentioned(kind: type) -> Iterator[str]:
    """Not in __init__ and its like: an argument that is only stored changes nothing."""
    for base in kind.__mro__:
        for name, member in vars(base).items():
            function = getattr(member, "fget", getattr(member, "func", member))
            if inspect.isfunction(function) and not name.startswith("__"):
                yield from _names(inspect.unwrap(function).__code__)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, str):
            yield constant


def _digest(value: Any) -> bytes:
    digest = hashlib.sha256()
    cloudpickle.dump(value, SimpleNamespace(write=digest.update))
    return digest.digest()
