"""Look inside an environment's wrappers, and give each of them observations of its own."""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from types import CodeType, SimpleNamespace
from typing import Any, Literal

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.wrappers import RecordEpisodeStatistics

from fedrac.envs.stock import MAKES_WRAPPERS
from fedrac.rollouts.watchdog import watch

MOST_LAYERS = 100


UNSEEING_STEPS = (gym.Wrapper.step, gym.ActionWrapper.step, gym.RewardWrapper.step)


def layers(env: Any) -> list[Any]:
    """Return `env`, and every environment that it wraps or holds, outermost first."""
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
    """Return whether any layer, or its pure functions, is neither Gymnasium's nor fedrac's."""
    parts = layers(env)
    parts += [layer.rules.env for layer in parts if type(layer).__name__ == "JaxEnv"]
    parts += [layer.func_env for layer in parts if "func_env" in attributes_of(layer)]
    return not all(type(part).__module__.startswith(("gymnasium.", "fedrac.")) for part in parts)


def compiling_warnings(env: Any) -> tuple[str, ...]:
    """Return a warning for each layer of pure functions that JAX could not trace."""
    causes = (attributes_of(layer).get("why_not_compiled") for layer in layers(env))
    return tuple(
        f"JAX cannot compile its functions, so they are called step by step, which is slow. {cause}"
        for cause in causes
        if cause
    )


def remembers_by_design(env: Any) -> bool:
    """Return whether `env` has a Box2D world, which remembers earlier episodes' contacts."""
    held = (value for layer in layers(env) for value in attributes_of(layer).values())
    return any(type(value).__name__ == "b2World" for value in held)


def used_state(env: Any) -> dict[tuple[int, str], bytes]:
    """Return a digest of each attribute that a layer's methods mention, by (depth, name)."""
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
    """Yield the names in a class's methods, but not in __init__, which only stores arguments."""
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


def copy_observations_for_wrappers(env: Any) -> None:
    """Make every environment inside `env` hand a copy of each observation to its wrapper.

    A wrapper that keeps past observations, as a frame stack does, would otherwise keep one array
    many times. The methods are replaced on the instance, so that a wrapper's `env` stays the
    object that it was given.
    """
    for wrapper in layers(env):
        if _ignores_observations(wrapper):
            continue
        for inner in held_environments(wrapper):
            if isinstance(inner, gym.Env) and not isinstance(inner.step, _Copying):
                vars(inner).update(step=_Copying(inner.step), reset=_Copying(inner.reset))


def with_own_observation(result: Any) -> Any:
    """Return the result of a `reset` or a `step`, with a copy of its observation."""
    if not (isinstance(result, tuple | list) and result):
        return result  # the simulator says what is wrong with it
    observation, *rest = result
    is_numbers = isinstance(observation, np.ndarray) and observation.dtype != object
    return observation.copy() if is_numbers else deepcopy(observation), *rest


class _Copying:
    """Calls `reset` or `step`. Unlike a closure, it follows a deep copy of its environment."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.__wrapped__ = method

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return with_own_observation(self.__wrapped__(*arguments, **keywords))


def _ignores_observations(wrapper: Any) -> bool:
    kind = type(wrapper)
    if kind in (*MAKES_WRAPPERS, RecordEpisodeStatistics):
        return True
    return getattr(kind, "step", None) in UNSEEING_STEPS and kind.reset is gym.Wrapper.reset


def notify(simulator: Any, event: Literal["on_pause", "on_resume"], timeout: float) -> None:
    """Call the method of that name, on the outermost wrapper or the environment that has one."""
    for member in getattr(simulator, "members", [simulator]):
        methods = (getattr(layer, event, None) for layer in layers(member.env))
        if method := next(filter(None, methods), None):
            with watch(timeout):
                method()
