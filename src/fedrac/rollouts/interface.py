"""Say how an environment departs from Gymnasium's interface, and what to do about it."""

import inspect
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from fedrac.core.errors import BadInput
from fedrac.rollouts.trajectory import BadStep, Misfit

FROM_OLD_GYM = (
    "Change it to reset(*, seed=None, options=None) → (observation, info) and step(action) → "
    "(observation, reward, terminated, truncated, info), with Gymnasium's spaces, "
    "or wrap it in shimmy.GymV21CompatibilityV0."
)
ONE_AGENT = (
    "A client is one agent. Wrap the environment so that it plays the other agents itself, "
    "and takes one action for one observation and one reward."
)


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
