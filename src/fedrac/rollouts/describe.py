"""Describe a Gymnasium environment's spaces as plain data, or say how it breaks the interface."""

import inspect
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from fedrac.core.errors import BadInput
from fedrac.core.moments import varies
from fedrac.core.spaces import Spaces
from fedrac.core.spaces.actions import (
    WIDEST_RANGE,
    WIDEST_REAL_RANGE,
    BoxActions,
    ChoiceActions,
    MixedActions,
    actions_in,
)
from fedrac.core.spaces.images import is_image
from fedrac.core.spaces.observations import Description, flat_size, flatten
from fedrac.models.networks import too_fine_for_float32
from fedrac.rollouts.trajectory import BadStep, Misfit

SAMPLED_ROWS = 64

FROM_OLD_GYM = (
    "Change it to reset(*, seed=None, options=None) → (observation, info) and step(action) → "
    "(observation, reward, terminated, truncated, info), with Gymnasium's spaces, "
    "or wrap it in shimmy.GymV21CompatibilityV0."
)
ONE_AGENT = (
    "A client is one agent. Wrap the environment so that it plays the other agents itself, "
    "and takes one action for one observation and one reward."
)


def describe(env: gym.Env) -> Spaces:
    """Return the environment's spaces as plain data, or raise BadInput for unsupported ones."""
    for name in ("observation_space", "action_space"):
        if not isinstance(space := getattr(env, name, None), gym.Space):
            agents = f" If it has one for each agent: {ONE_AGENT}" * isinstance(space, dict | list)
            raise BadInput(
                f"The environment's {name} is {space!r:.200}, not a Gymnasium space.{agents}"
            )
    described = Spaces(_observation(env.observation_space), describe_actions(env.action_space))
    if not (described.observation_size and described.actions.outputs):
        raise BadInput(f"The environment has an empty space: {described}.")
    return described


def with_images(described: Spaces, env: gym.Env) -> Spaces:
    """Return the environment's `described` spaces, in which each Box that is an image says so."""
    return replace(described, observation=_marked(env.observation_space, described.observation))


def _marked(space: gym.Space, described: Description) -> Description:
    if isinstance(space, spaces.Box) and is_image(space.shape, space.dtype):
        return described | {"kind": "Image"}
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.values() if isinstance(space, spaces.Dict) else space
        return described | {"parts": list(map(_marked, parts, described["parts"]))}
    return described


def describes(stored: Spaces, env: gym.Env) -> bool:
    """Return whether a policy of version 0.1 has these spaces, if it was trained in `env`.

    That version took the bounds that the outermost wrapper declares, and never very wide ones.
    """
    declared = describe(env)
    action = {key: value for key, value in declared.action.items() if key != "real"}
    return replace(declared, action=action) == stored


def _observation(space: gym.Space) -> Description:
    match space:
        case spaces.Box():
            return {"kind": "Box", "shape": list(space.shape)}
        case spaces.MultiBinary():
            return {"kind": "MultiBinary", "shape": list(space.shape)}
        case spaces.Discrete() | spaces.MultiDiscrete():
            return _choices(space)
        case spaces.Dict():
            parts = list(map(_observation, space.spaces.values()))
            return {"kind": "Dict", "keys": _keys(space), "parts": parts}
        case spaces.Tuple() | spaces.OneOf():
            kind = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
            return {"kind": kind, "parts": list(map(_observation, space.spaces))}
        case spaces.Text():
            characters = "".join(space.character_list if _sorts_sets() else space.characters)
            return {"kind": "Text", "length": space.max_length, "characters": characters}
    raise BadInput(
        f"{type(space).__name__} observations do not flatten to a fixed size. "
        "Wrap the environment so that it gives a Box."
    )


def _keys(space: spaces.Dict) -> list[str | int]:
    return [key if isinstance(key, int) else str(key) for key in space.spaces]


def _sorts_sets() -> bool:
    """Older Gymnasiums list a set of characters in another order in each process."""
    usual = spaces.Text(1)
    return "".join(usual.character_list) == usual.characters


def actions_of(space: gym.Space) -> BoxActions | ChoiceActions:
    """Return what turns a network's outputs into actions of a `space` with no parts."""
    if isinstance(actions := actions_in(describe_actions(space)), MixedActions):
        raise BadInput(f"The action space has parts: {space!s:.200}.")
    return actions


def describe_actions(space: gym.Space) -> Description:
    """Return an action space as plain data, or raise BadInput for an unsupported one."""
    described: Description
    match space:
        case spaces.Box():
            low, high = (
                [float(x) if np.isfinite(x) else None for x in bound.ravel()]
                for bound in (space.low, space.high)
            )
            described = {"kind": "Box", "shape": list(space.shape), "low": low, "high": high}
            if _has_wide_bounds(space):
                described["real"] = True
        case spaces.Discrete() | spaces.MultiDiscrete() | spaces.MultiBinary():
            described = _choices(space)
        case spaces.Dict():
            parts = list(map(describe_actions, space.spaces.values()))
            return {"kind": "Dict", "keys": _keys(space), "parts": parts}
        case spaces.Tuple():
            return {"kind": "Tuple", "parts": list(map(describe_actions, space.spaces))}
        case _:
            raise BadInput(
                f"{type(space).__name__} actions are not supported: {space!s:.200}. Wrap the "
                "environment so that it takes Box, Discrete, MultiDiscrete or MultiBinary actions, "
                "or a Dict or a Tuple of those."
            )
    return described | {"dtype": np.dtype(space.dtype).name}


def _has_wide_bounds(space: spaces.Box) -> bool:
    """Return whether bounds are as wide as a frequency's, and not just a type's limits."""
    half = space.high.astype(np.float64) / 2 - space.low.astype(np.float64) / 2
    is_wide = (half >= WIDEST_RANGE) & (half < WIDEST_REAL_RANGE)
    return bool(is_wide.any()) and np.dtype(space.dtype).kind == "f"


def _choices(space: spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary) -> Description:
    if isinstance(space, spaces.MultiBinary):
        kind = "MultiBinary"
        sizes = np.full(space.shape, 2)
        starts = np.zeros(space.shape, int)
    elif isinstance(space, spaces.Discrete):
        kind = "Discrete"
        sizes = np.array(space.n)
        starts = np.array(space.start)
    else:
        kind = "MultiDiscrete"
        sizes = space.nvec
        starts = space.start
    shape = list(sizes.shape)
    return {
        "kind": kind,
        "shape": shape,
        "sizes": sizes.ravel().tolist(),
        "starts": starts.ravel().tolist(),
    }


def flattener(space: gym.Space, description: Description) -> Callable[[Any], np.ndarray]:
    """Return a quick `flatten` for one observation. That gives a copy, in the readings' dtype."""
    match space:
        case spaces.Box() if description["kind"] == "Image":
            return lambda observation: np.zeros(0, np.float32)
        case spaces.Box() | spaces.MultiBinary():
            size = math.prod(space.shape)
            return lambda observation: np.array(observation).reshape(size)
        case spaces.Dict():
            joined = _joiner(list(space.spaces.values()), description)
            return lambda observation: joined([observation[key] for key in space.spaces])
        case spaces.Tuple():
            return _joiner(list(space.spaces), description)
        case spaces.Discrete():
            return partial(_one_hot, int(space.n), int(space.start))
    size = flat_size(description)
    return lambda observation: flatten(description, observation, np.float64).reshape(size)


def _one_hot(choices: int, start: int, observation: Any) -> np.ndarray:
    flat = np.zeros(choices, np.float32)
    flat[range(start, start + choices).index(np.asarray(observation).item())] = 1
    return flat


def _joiner(parts: list[gym.Space], description: Description) -> Callable[[Any], np.ndarray]:
    each = list(map(flattener, parts, description["parts"]))
    return lambda values: np.concatenate(
        [flat(value) for flat, value in zip(each, values, strict=True)] or [np.zeros(0, np.float32)]
    )


def needs_float64(rows: Sequence[np.ndarray] | np.ndarray) -> bool:
    """Return whether float32 would blur a rollout's readings, as it does a clock's."""
    sample = np.array(rows[:: math.ceil(len(rows) / SAMPLED_ROWS)])
    if np.can_cast(sample.dtype, np.float32):
        return False
    sample = sample.astype(np.float64)
    centre = np.median(sample, 0)
    spread = sample.std(0)
    usual_spread = np.median(abs(sample - centre), 0)  # which no wild reading can inflate
    spread = np.where(usual_spread > 0, usual_spread, spread)
    return too_fine_for_float32(centre, np.where(varies(spread**2, centre), spread, np.inf))


def check_kind(env: Any) -> None:
    """Refuse what is plainly no single Gymnasium environment, without resetting it."""
    name = type(getattr(env, "unwrapped", env)).__name__
    libraries = {base.__module__.partition(".")[0] for base in type(env).__mro__}
    if not isinstance(env, gym.Env) and getattr(env, "num_envs", 1) != 1:
        raise BadInput(
            f"population.env gave a vector environment, {name}, of {env.num_envs} copies. "
            "Return one environment, as gymnasium.make does, "
            "and set population.clients or population.envs_per_client instead."
        )
    has_spaces = isinstance(getattr(env, "action_space", None), gym.Space)
    if "pettingzoo" in libraries or (hasattr(env, "possible_agents") and not has_spaces):
        agents = _shown(getattr(env, "possible_agents", []))
        raise BadInput(
            f"population.env gave a multi-agent environment in PettingZoo's style, {name}, "
            f"with the agents {agents}. {ONE_AGENT}"
        )
    if not all(callable(getattr(env, method, None)) for method in ("reset", "step")):
        raise BadInput(f"population.env returned {env!r:.80}, not a Gymnasium environment.")
    if call := _reset_without_seed(_under_gymnasiums_wrappers(env)):
        raise BadInput(f"{name} has Gym's old interface: reset{call} takes no seed. {FROM_OLD_GYM}")
    if type(getattr(env, "action_space", None)).__module__.startswith("gym."):
        raise BadInput(
            f"{name} is written for the old Gym: its action space is a gym.spaces."
            f"{type(env.action_space).__name__}. Import gymnasium in place of gym, or wrap it "
            "in shimmy.GymV26CompatibilityV0."
        )


def bad_reset(result: Any) -> BadStep:
    return Misfit(f"reset() returned {_shown(result)}, not (observation, info). {FROM_OLD_GYM}")


def bad_step(result: Any) -> BadStep:
    """Return the error that says how a result of `step` departs from Gymnasium's."""
    came = f"step() returned {_shown(result)}"
    if not (isinstance(result, tuple | list) and len(result) in (4, 5)):
        return Misfit(f"{came}, not (observation, reward, terminated, truncated, info).")
    if any(isinstance(part, Mapping) for part in result[1:-1]):
        return Misfit(f"{came}, with a dict for several agents. {ONE_AGENT}")
    if len(result) == 4:
        return Misfit(f"{came}, four values as in the old Gym. {FROM_OLD_GYM}")
    return Misfit(f"{came}. Give one number for the reward, and one boolean for each end.")


def bad_observation(observation: Any, space: gym.Space, method: str) -> BadStep:
    """Return the error for an observation that does not fit its space."""
    cure = "Change the observation or observation_space, so that they agree."
    if isinstance(observation, Mapping) and not isinstance(space, gym.spaces.Dict):
        cure = f"If its keys name sensors, declare a Dict space. If they name agents: {ONE_AGENT}"
    return Misfit(
        f"{method}() returned the observation {_shown(observation)}, "
        f"which does not fit {space!s:.200}. {cure}"
    )


def _under_gymnasiums_wrappers(env: Any) -> Any:
    """Return what Gymnasium's own wrappers hold. Others may mend the old interface."""
    while isinstance(env, gym.Wrapper) and type(env).reset.__module__.startswith("gymnasium."):
        env = env.env
    return env


def _reset_without_seed(env: Any) -> inspect.Signature | None:
    with suppress(ValueError):  # a compiled method may have no signature
        signature = inspect.signature(env.reset)
        try:
            signature.bind_partial(seed=0)
        except TypeError:
            return signature
    return None


class _Brief(reprlib.Repr):
    def repr_ndarray(self, array: np.ndarray, level: int) -> str:
        return f"<{array.dtype} array of shape {array.shape}>"


_shown = _Brief().repr
