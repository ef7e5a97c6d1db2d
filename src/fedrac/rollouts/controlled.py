"""Let the user's controller drive an environment, through the loop that runs any policy."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.config.tags import with_values
from fedrac.core.spaces.actions import BoxActions, ChoiceActions
from fedrac.population.controller import Act, controller_maker
from fedrac.population.params import Params
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.simulator import open_simulator
from fedrac.rollouts.steps import BadStep

BAD_ACTION = "The controller's action"


def open_controlled(config: Config, client: int, params: Params) -> GymSimulator:
    """The client's environment, in which the controller's actions replace the policy's."""
    make = controller_maker(config, params)
    plain = with_values(config, {"population.fast_paths": False})  # a fast path has no step()
    simulator = open_simulator(plain, client, params)
    assert isinstance(simulator, GymSimulator)
    make = minding_masks(make, simulator)
    simulator.env = Controlled(simulator.env, make, simulator.spaces.actions)  # type: ignore[assignment]
    return simulator


def controller_warnings(config: Config, env: Any) -> tuple[str, ...]:
    """One written for the bare environment may run on, and lose through no fault of its own."""
    if not (config.population.controller and config.population.wrappers):
        return ()
    bare = getattr(env, "unwrapped", env)
    return tuple(
        f"Wrappers change the {kind}s, and the controller takes the policy's place outside them. "
        f"Check that it is written for the outermost wrapper's {kind}s."
        for kind in ("observation", "action")
        if getattr(env, f"{kind}_space") != getattr(bare, f"{kind}_space", None)
    )


def minding_masks(make: Callable[[], Act], simulator: GymSimulator) -> Callable[[], Act]:
    """An `act` that names `mask` is given it, flat. No controller may take an illegal action."""
    actions = simulator.spaces.actions
    if not isinstance(actions, ChoiceActions):
        return make

    def made() -> Act:
        act, wants_mask = make(), False
        with suppress(ValueError):  # a compiled function may have no signature
            wants_mask = "mask" in inspect.signature(act).parameters

        def legally(observation: Any) -> Any:
            legal = np.ones(actions.outputs, bool) if simulator.mask is None else simulator.mask
            told = {"mask": legal.copy()} if wants_mask else {}
            action = valid_action(actions, act(observation, **told))
            firsts = np.cumsum([0, *actions.choices[:-1]])
            if not legal[firsts + np.ravel(action).astype(int) - actions.starts].all():
                raise BadStep(
                    f"{BAD_ACTION} {action} is one that the action mask forbids. "
                    "Write act(observation, mask), and choose among the legal ones."
                )
            return action

        return legally

    return made


class Controlled:
    """An environment with its controller, which is made afresh at each reset."""

    def __init__(
        self, env: Any, make: Callable[[], Act], actions: BoxActions | ChoiceActions
    ) -> None:
        self.env, self._make, self._actions = env, make, actions
        self.disturb: Callable[[Any, Any], Any] = lambda own, proposal: own  # the action to take

    def reset(self, seed: int | None = None) -> Any:
        self._act = self._make()
        self._latest = self.env.reset(seed=seed)
        return self._latest

    def step(self, proposal: Any) -> Any:
        own = valid_action(self._actions, self._act(self._latest[0]))
        self._latest = self.env.step(self.disturb(own, proposal))
        return self._latest

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)


def valid_action(actions: BoxActions | ChoiceActions, action: Any) -> Any:
    """A controller's action in the space's own shape and type. It is clipped, as a policy's is."""
    try:
        flat = np.asarray(action, np.float64).reshape(actions.shape).ravel()
    except (TypeError, ValueError):
        raise BadStep(
            f"{BAD_ACTION} should have the shape {actions.shape}, and is {action!r:.60}."
        ) from None
    if not np.isfinite(flat).all():
        raise BadStep(f"{BAD_ACTION} is not finite: {action!r:.60}.")
    if isinstance(actions, BoxActions):
        flat = (np.rint(flat) if actions.whole else flat).clip(actions.low, actions.high)
        return flat.astype(actions.dtype).reshape(actions.shape)
    options = flat - actions.starts
    if ((options < 0) | (options >= actions.choices) | (options % 1 != 0)).any():
        raise BadStep(f"{BAD_ACTION} is not in the action space: {action!r:.60}.")
    return flat.astype(actions.dtype).reshape(actions.shape)[()]
