"""Let the user's controller drive an environment, through the loop that runs any policy.

The controller gets the bare environment's observations and gives its actions, at each of its
steps. `population.wrappers` still pay the rewards and end the episodes, so that the controller's
return is measured as the policy's is.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.config.base import with_values
from fedrac.core.errors import BadInput
from fedrac.core.spaces.actions import BoxActions, ChoiceActions
from fedrac.models.policy import Policy
from fedrac.population.clients import Params
from fedrac.population.controller import Act, controller_maker
from fedrac.rollouts.action_masks import Mask, mask_reader
from fedrac.rollouts.action_wrappers import ActionPath
from fedrac.rollouts.describe import actions_of
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.simulator import open_simulator
from fedrac.rollouts.trajectory import BadStep, Rollout
from fedrac.rollouts.wrappers import with_own_observation

BAD_ACTION = "The controller's action"
NOT_INVERTIBLE = (
    "The policy cannot imitate the controller, because the action wrapper {} cannot be inverted: "
    "{}. Remove the wrapper, or apply it in the function that makes the environment and write "
    'the controller for its actions, or set federation.start = "random".'
)


def open_controlled(config: Config, client: int, params: Params) -> GymSimulator:
    """Return the client's environment, in which the controller's actions replace the policy's."""
    tap = _Tap(controller_maker(config, params), config.uses_masks)
    plain = with_values(config, {"population.fast_paths": False})  # a fast path has no step()
    is_wrapped = bool(config.population.wrappers)
    simulator = open_simulator(plain, client, params, tap.insert if is_wrapped else None)
    assert isinstance(simulator, GymSimulator)
    if not is_wrapped:
        tap.attach(simulator.env)
    simulator.env = Controlled(simulator, tap, is_wrapped)  # type: ignore[assignment]
    return simulator


class Controlled:
    """An environment with its wrappers and its controller.

    A demonstration sets `disturb`. That gets the controller's action in the policy's terms and the
    policy's proposal, and returns the action to take.

    Attributes:
        is_on: Whether the controller drives. If not, the policy's actions pass.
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
        self.start = with_own_observation(result)
        return result

    def step(self, proposal: Any) -> Any:
        if not self.is_on:
            return self._outermost.step(proposal)
        actions: Any = self._simulator.spaces.actions  # one with parts is never disturbed
        tap = self._tap
        tap.outer_mask = self._simulator.mask if self._path.is_direct else None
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

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)


class _Tap:
    """Shows the bare environment's observations to the controller, and hands it the actions."""

    def __init__(self, make: Callable[[], Act], uses_masks: bool) -> None:
        self._make = make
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
        self._wants_mask = False
        with suppress(ValueError):  # a compiled function may have no signature
            self._wants_mask = "mask" in inspect.signature(self._act).parameters
        return self._seen(self._reset(**arguments))

    def step(self, action: Any) -> Any:
        if self.choose:
            action = self.choose(self.controllers_action(), action)
        return self._seen(self._step(action))

    def controllers_action(self) -> Any:
        """Return the action for the latest observation. The controller sees each only once."""
        if self._action is None:
            self._action = self._asked()
        return self._action

    def _seen(self, result: Any) -> Any:
        self._latest = with_own_observation(result)
        self._action = None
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


def demonstration(
    simulator: Any,
    silent: Policy,
    exploration: Sequence[float],
    steps: int,
    rng: np.random.Generator,
    seed: int,
) -> Rollout:
    """Record the controller at work, while a little noise shows how it recovers from mistakes.

    The noise moves the action that is taken, and not the recorded one (Laskey et al., DART).

    Args:
        simulator: As `open_controlled` gives it.
        silent: A policy whose outputs are zero, and which so proposes legal choices at random.
        exploration: For each part of an action, the noise's deviation or a random choice's chance.
        steps: The rollout's length.
        rng: The source of the noise.
        seed: For the first reset.
    """
    actions = simulator.spaces.actions
    noise = silent.noise(rng, steps)
    raw_actions: list[np.ndarray] = []
    if isinstance(actions, BoxActions):
        pushes = noise * np.array(exploration)
    else:
        pushes = rng.random((steps, len(exploration))) < exploration

    def disturb(own: Any, proposal: Any) -> Any:
        push = pushes[len(raw_actions)]
        raw_actions.append(actions.encode(np.ravel(own)))
        if not push.any():
            return own
        if isinstance(actions, BoxActions):
            return actions.decode(raw_actions[-1] + push).astype(own.dtype)
        return np.where(push.reshape(own.shape), proposal, own)[()]

    simulator.env.disturb = disturb
    rollout: Rollout = simulator.collect(silent, noise, seed)
    return rollout._replace(steps=rollout.steps._replace(raw_actions=np.array(raw_actions)))
