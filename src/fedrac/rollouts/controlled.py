"""Run the user's controller in an environment: to drive it, or to shield it from the policy.

The controller gets the bare environment's observations and gives its actions, at each of its
steps. `population.wrappers` still pay the rewards and end the episodes, so that the controller's
return is measured as the policy's is.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from fedrac.config import Config
from fedrac.config.base import with_values
from fedrac.core.errors import BadInput
from fedrac.core.spaces import Spaces
from fedrac.core.spaces.actions import BoxActions, ChoiceActions
from fedrac.population.clients import Params
from fedrac.population.controller import CONTROLLER, Act
from fedrac.rollouts.action_masks import Mask, mask_reader
from fedrac.rollouts.action_wrappers import ActionPath
from fedrac.rollouts.describe import actions_of
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.shield import Shield
from fedrac.rollouts.simulator import OnBare, Simulator, gym_simulator, make_for, open_simulator
from fedrac.rollouts.trajectory import BadStep
from fedrac.rollouts.wrappers import with_own_observation

BAD_ACTION = "The controller's action"
NOT_INVERTIBLE = (
    "The policy cannot imitate the controller, because the action wrapper {} cannot be inverted: "
    "{}. Remove the wrapper, or apply it in the function that makes the environment and write "
    'the controller for its actions, or set federation.start = "random".'
)
NOT_BOUNDED = (
    "A bound on the correction does not work with the action wrapper {}, as the deployed policy "
    "would not know the controller's units. Apply it in the function that makes the environment, "
    "and write the controller for its actions."
)

Make = Callable[[OnBare | None], Simulator]


def open_controlled(config: Config, client: int, params: Params) -> GymSimulator:
    """Return the client's environment, in which the controller's actions replace the policy's."""
    plain = with_values(config, {"population.fast_paths": False})  # a fast path has no step()
    return _with_controller(config, params, partial(open_simulator, plain, client, params))


def open_shielded(config: Config, client: int, params: Params) -> Simulator:
    """Return the client's environment for the policy, under any bound and guard."""
    return _shielded(config, params, partial(open_simulator, config, client, params))


def open_with_arguments(
    config: Config, client: int, params: Params, arguments: Params, spaces: Spaces | None = None
) -> GymSimulator:
    """Return a shielded environment on no fast path, made with these `arguments`."""

    def make(on_bare: OnBare | None) -> GymSimulator:
        return gym_simulator(config, *make_for(config, client, arguments, on_bare), spaces)

    return cast(GymSimulator, _shielded(config, params, make))


def _shielded(config: Config, params: Params, make: Make) -> Simulator:
    if not config.is_shielded:
        return make(None)
    simulator = _with_controller(config, params, make)
    simulator.machine.is_on = False
    return simulator


def _with_controller(config: Config, params: Params, make: Make) -> GymSimulator:
    shield = Shield(config, params)
    tap = _Tap(CONTROLLER.maker(config, params), shield, config.uses_masks)
    is_wrapped = bool(config.population.wrappers)
    simulator = make(tap.insert if is_wrapped else None)
    assert isinstance(simulator, GymSimulator)
    if not is_wrapped:
        tap.attach(simulator.env)
    try:
        shield.check(tap.actions)
    except BadInput:
        simulator.close()
        raise
    simulator.use_spaces(replace(simulator.spaces, correction=config.safety.max_correction))
    simulator.machine = Controlled(simulator, tap, is_wrapped)
    return simulator


class Controlled:
    """An environment with its wrappers and its controller.

    A demonstration sets `disturb`. That gets the controller's action in the policy's terms and the
    policy's proposal, and returns the action to take.

    Attributes:
        is_on: Whether the controller drives. If not, the policy's actions go to the shield.
        start: What the latest reset returned.
    """

    def __init__(self, simulator: GymSimulator, tap: "_Tap", is_wrapped: bool) -> None:
        self.env = simulator.env
        self._simulator = simulator
        self._tap = tap
        self._outermost: Any = self.env if is_wrapped else tap
        self.disturb: Callable[[Any, Any], Any] | None = None
        self.is_on = True
        self.start: Any = None

    def reset(self, seed: int | None = None) -> Any:
        self._tap.choose = None  # any steps that a wrapper takes in its reset are its own
        result = self._outermost.reset(seed=seed)
        self._path = ActionPath(self.env, self._tap.bare)
        if self._tap.shield.bound and not self._path.is_direct:
            raise BadInput(NOT_BOUNDED.format(self._path.suspects))
        self.start = with_own_observation(result)
        return result

    def controllers_action(self) -> Any:
        """Return the controller's action for the latest observation."""
        return self._tap.controllers_action()

    @property
    def was_guarded(self) -> bool | None:
        return self._tap.shield.was_guarded

    def step(self, proposal: Any) -> Any:
        tap = self._tap
        tap.outer_mask = self._simulator.mask if self._path.is_direct else None
        if not self.is_on:
            return self._outermost.step(proposal)
        actions: Any = self._simulator.spaces.env_actions  # one with parts is never disturbed
        own = tap.controllers_action()
        outer, culprit = self._path.invert(own)
        if self.disturb:
            if culprit:
                why = f"none of its actions was found to give the controller's {own}"
                raise BadInput(NOT_INVERTIBLE.format(culprit, why))
            outer = outer if self._path.is_direct else valid_action(actions, outer)
            outer = self.disturb(outer, proposal)
            tap.choose = self._disturbed(outer)
        else:
            tap.choose = lambda own, arrived: own
            if outer is None:  # a wrapper that charges for actions must not charge for another's
                is_box = isinstance(actions, BoxActions)
                outer = valid_action(actions, np.zeros(actions.shape)) if is_box else proposal
        return self._outermost.step(outer)

    def _disturbed(self, sent: Any) -> Callable[[Any, Any], Any]:
        """Return what chooses the bare environment's actions during one disturbed step.

        Where a wrapper repeats the step, the controller acts each time, with the same disturbance.
        """
        first: list[Any] = []
        actions = self._tap.actions

        def choose(own: Any, arrived: Any) -> Any:
            if not first:
                if self._outermost is not self._tap and not self._path.delivers(sent, arrived):
                    why = "what it passes on does not follow from the action that it is given"
                    raise BadInput(NOT_INVERTIBLE.format(self._path.suspects, why))
                first.extend([own, arrived])
                return arrived
            if isinstance(actions, BoxActions):
                return valid_action(actions, own + (np.reshape(first[1], own.shape) - first[0]))
            return own if actions and np.array_equal(*first) else arrived

        return choose


class _Tap:
    """Shows the bare environment's observations to the controller, and hands it the actions."""

    def __init__(self, make: Callable[[], Act], shield: Shield, uses_masks: bool) -> None:
        self._make = make
        self.shield = shield
        self._uses_masks = uses_masks
        # From the controller's action and the one that the wrappers sent, to the one to take.
        self.choose: Callable[[Any, Any], Any] | None = None
        self.outer_mask: Mask = None  # for a mask that only a wrapper provides
        self.actions: BoxActions | ChoiceActions | None = None
        self._action: Any = None  # the controller's, for the latest observation

    def attach(self, bare: Any) -> None:
        self.bare = bare
        self._reset = bare.reset
        self._step = bare.step
        with suppress(BadInput):  # under a wrapper it may take any action, such as a Dict
            self.actions = actions_of(bare.action_space)
        self._read_mask = None
        if self._uses_masks and isinstance(self.actions, ChoiceActions):
            self._read_mask = mask_reader(bare, self.actions)

    def insert(self, bare: Any) -> None:
        """Attach, and take the calls of the wrappers that are about to be put round `bare`."""
        self.attach(bare)
        vars(bare).update(reset=self.reset, step=self.step)

    def reset(self, **arguments: Any) -> Any:
        self._act = self._make()
        self.shield.begin_episode()
        self._wants_mask = False
        with suppress(ValueError):  # a compiled function may have no signature
            self._wants_mask = "mask" in inspect.signature(self._act).parameters
        return self._seen(self._reset(**arguments))

    def step(self, action: Any) -> Any:
        if self.choose:
            action = self.choose(self.controllers_action(), action)
        if self.shield.is_on:
            controllers = self.controllers_action()
            action = self.shield.allowed(action, controllers, self.actions)
        return self._seen(self._step(action))

    def controllers_action(self) -> Any:
        """Return the action for the latest observation. The controller sees each only once."""
        if self._action is None:
            self._action = self._asked()
        return self._action

    def _seen(self, result: Any) -> Any:
        self._latest = with_own_observation(result)
        self._action = None
        self.shield.see(result)
        return result

    def _asked(self) -> Any:
        """Ask the controller for a legal action. An `act` that names `mask` is given it, flat."""
        actions = self.actions
        observation = self._latest[0]
        info = self._latest[-1]
        if not isinstance(actions, ChoiceActions):
            action = self._act(observation)
            return valid_action(actions, action) if actions else action
        masks = [self._read_mask(info) if self._read_mask else None, self.outer_mask]
        legal = np.ones(actions.outputs, bool)
        for mask in masks:
            legal &= True if mask is None else mask
        self.outer_mask = None  # it is stale if a wrapper repeats the step
        told = {"mask": legal.copy()} if self._wants_mask else {}
        action = valid_action(actions, self._act(observation, **told))
        firsts = np.cumsum([0, *actions.choices[:-1]])
        if not legal[firsts + np.ravel(action).astype(int) - actions.starts].all():
            raise BadStep(
                f"{BAD_ACTION} {action} is one that the action mask forbids. "
                "Write act(observation, mask), and choose among the legal ones."
            )
        return action


def valid_action(actions: BoxActions | ChoiceActions, action: Any) -> Any:
    """Return a controller's action in the space's shape and type, clipped as a policy's is."""
    try:
        flat = np.asarray(action, np.float64).reshape(actions.shape).ravel()
    except (TypeError, ValueError):
        raise BadStep(
            f"{BAD_ACTION} should have the shape {actions.shape}, and is {action!r:.60}."
        ) from None
    if not np.isfinite(flat).all():
        raise BadStep(f"{BAD_ACTION} is not finite: {action!r:.60}.")
    if isinstance(actions, BoxActions):
        flat = (np.rint(flat) if actions.is_integer else flat).clip(actions.low, actions.high)
        return flat.astype(actions.dtype).reshape(actions.shape)
    options = flat - actions.starts
    if ((options < 0) | (options >= actions.choices) | (options % 1 != 0)).any():
        raise BadStep(f"{BAD_ACTION} is not in the action space: {action!r:.60}.")
    return flat.astype(actions.dtype).reshape(actions.shape)[()]
