"""What wrappers do to actions: the bounds that they hide, and the way back through them.

It is found by running copies of the wrappers, without stepping the environment.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from fedrac.core.spaces import Spaces
from fedrac.core.spaces.actions import BoxActions, ChoiceActions
from fedrac.rollouts.describe import actions_of, describe_actions
from fedrac.rollouts.wrappers import wrappers_of

# Errors are shares of half an action's range, so that its unit does not matter.
EXACT = 1e-6
CLOSE_ENOUGH = 1e-3
MOST_OPTIONS = 10_000  # that are tried to invert a wrapper which takes choices
MOST_ITERATIONS = 40
# for a Jacobian
WIDE_DIFFERENCE = 0.5
NARROW_DIFFERENCE = 1e-3

REPLACED_ON_INSTANCES = ("step", "reset", "close")  # by fedrac, with the real wrapper's methods


def with_hidden_bounds(spaces: Spaces, env: Any) -> Spaces:
    """Return `spaces` with the action bounds of the environment inside a wrapper like ClipAction.

    Such a wrapper declares a wider Box and then clips. A policy that was scaled to the wider Box
    would explore where every action is clipped to the same one.
    """
    if not isinstance(env.action_space, Box):
        return spaces
    with suppress(Exception):  # a wrapper that cannot be tried keeps the bounds that it declares
        for wrapper in wrappers_of(env):
            outer = wrapper.action_space
            inner = wrapper.env.action_space
            if _is_wider(outer, inner) and _only_clips(wrapper):
                bounds = {key: describe_actions(inner)[key] for key in ("low", "high")}
                spaces = replace(spaces, action=spaces.action | bounds)
            elif _alters_actions(wrapper) and not _keeps_usual_actions(wrapper):
                break
    return spaces


class ActionPath:
    """The wrappers between `env` and `bare` that alter actions, as they are after a reset."""

    def __init__(self, env: Any, bare: Any) -> None:
        wrappers = itertools.takewhile(lambda wrapper: wrapper is not bare, wrappers_of(env))
        self.wrappers = list(wrappers)
        self._maps = [_ActionMap(each) for each in self.wrappers if _alters_actions(each)]
        self._bare_space = bare.action_space
        self.is_direct = not self._maps and env.action_space == bare.action_space

    def invert(self, action: Any) -> tuple[Any, str | None]:
        """Find the outermost wrapper's action that gives the bare environment `action`.

        Returns:
            The nearest that was found, or None. And the name of the first wrapper that has no
            such action, or None if all have.
        """
        if not (self._maps or self.is_direct):
            return None, self.suspects
        culprit = None
        for each in reversed(self._maps):
            try:
                action, error = each.invert(action)
            except Exception:  # the wrapper cannot be run on its own
                return None, culprit or each.name
            if not error <= CLOSE_ENOUGH:
                culprit = culprit or each.name
        return action, culprit

    def delivers(self, sent: Any, arrived: Any) -> bool:
        """Return whether the wrappers turn `sent` into `arrived`, with no delay or noise."""
        for each in self._maps:
            sent = each.forward(sent)
        expected, actual = (_flat(self._bare_space, action) for action in (sent, arrived))
        scale = _half_ranges(self._bare_space, abs(expected))
        return bool((abs(actual - expected) <= CLOSE_ENOUGH * scale).all())

    @property
    def suspects(self) -> str:
        """Return the names of the wrappers that may have altered an action."""
        names = [type(each).__name__ for each in self.wrappers if _handles_actions(each)]
        return " or ".join(dict.fromkeys(names)) or "in population.wrappers"


class _ActionMap:
    """One wrapper's function from its own actions to those of the environment inside it."""

    def __init__(self, wrapper: Any) -> None:
        self.name = type(wrapper).__name__
        self._wrapper = wrapper
        self._outer_space = wrapper.action_space
        self._inner_space = wrapper.env.action_space

    def forward(self, action: Any) -> Any:
        action = action.copy() if isinstance(action, np.ndarray) else action
        try:
            self._copy.step(action)
        except Stepped as stepped:
            return stepped.action
        raise ValueError("The wrapper did not step its environment.")

    def invert(self, action: Any) -> tuple[Any, float]:
        """Return the action that the wrapper turns into the nearest to `action`, and its error."""
        target = _flat(self._inner_space, action)
        if isinstance(self._actions, ChoiceActions):
            options, images = self._table
            scale = _half_ranges(self._inner_space, abs(images).max(0))
            errors = abs((images - target) / scale).max(1)
            return options[errors.argmin()], errors.min()
        if not isinstance(self._inner_space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
            with suppress(ValueError):  # it has another shape
                same = np.reshape(action, self._actions.shape).astype(self._actions.dtype)
                if same in self._outer_space and np.array_equal(self.forward(same), action):
                    return same, 0.0
        return self._solved(target)

    @cached_property
    def _copy(self) -> Any:
        return copy_of_wrapper(self._wrapper, StandIn(self._wrapper.env))

    @cached_property
    def _actions(self) -> BoxActions | ChoiceActions:
        return actions_of(self._outer_space)

    @cached_property
    def _table(self) -> tuple[list[Any], np.ndarray]:
        """Return every choice, and what the wrapper makes of each."""
        actions = self._actions
        assert isinstance(actions, ChoiceActions)
        if math.prod(actions.choices) > MOST_OPTIONS:
            raise ValueError("The wrapper has too many actions to try each.")
        numbers = np.array(list(itertools.product(*map(range, actions.choices)))) + actions.starts
        options = [row.astype(actions.dtype).reshape(actions.shape)[()] for row in numbers]
        images = [_flat(self._inner_space, self.forward(option)) for option in options]
        return options, np.array(images)

    def _image(self, scores: np.ndarray) -> np.ndarray:
        return _flat(self._inner_space, self.forward(self._actions.decode(scores)))

    @cached_property
    def _overall_jacobian(self) -> np.ndarray:
        return _jacobian(self._image, np.zeros(self._actions.outputs), WIDE_DIFFERENCE)

    def _solved(self, target: np.ndarray) -> tuple[Any, float]:
        """Solve by the Gauss-Newton method. An affine wrapper needs one step."""
        overall = self._overall_jacobian
        scale = _half_ranges(self._inner_space, np.maximum(abs(overall).sum(1), abs(target)))
        assert isinstance(self._actions, BoxActions)
        limit = np.where(self._actions.bounded, 1, np.inf)

        def residual(scores: np.ndarray) -> np.ndarray:
            return (self._image(scores) - target) / scale

        def improved(scores: np.ndarray, jacobian: np.ndarray) -> np.ndarray | None:
            before = residual(scores)
            step = np.linalg.lstsq(jacobian, before)[0]
            for halvings in range(8):
                tried = (scores - step / 2**halvings).clip(-limit, limit)
                if np.linalg.norm(residual(tried)) < np.linalg.norm(before):
                    return tried
            return None

        scores = np.zeros(self._actions.outputs)
        for iteration in range(MOST_ITERATIONS):
            if abs(residual(scores)).max() <= EXACT:
                break
            better = None
            if iteration:
                better = improved(scores, _jacobian(residual, scores, NARROW_DIFFERENCE))
            if better is None:  # the first step, or a flat stretch such as a dead band
                better = improved(scores, overall / scale[:, None])
            if better is None:
                break
            scores = better
        return self._actions.decode(scores), abs(residual(scores)).max()


def _jacobian(
    function: Callable[[np.ndarray], np.ndarray], point: np.ndarray, difference: float
) -> np.ndarray:
    moves = difference * np.eye(len(point))
    columns = [function(point + move) - function(point - move) for move in moves]
    return np.array(columns).T / (2 * difference)


def _flat(space: gym.Space, action: Any) -> np.ndarray:
    flat = action if isinstance(space, Box) else gym.spaces.flatten(space, action)
    return np.asarray(flat, np.float64).ravel()


def _half_ranges(space: gym.Space, if_unbounded: np.ndarray) -> np.ndarray:
    """Return a positive scale for each number of a flat action."""
    box: Any = space if isinstance(space, Box) else gym.spaces.flatten_space(space)
    half = box.high.ravel().astype(np.float64) / 2 - box.low.ravel().astype(np.float64) / 2
    is_bounded = half < np.finfo(np.float32).max / 4
    scale = np.where(is_bounded, half, if_unbounded)
    return np.where(scale > 0, scale, 1)


def _handles_actions(wrapper: Any) -> bool:
    """Return whether a wrapper sees actions, and is not known to pass them on as they are."""
    is_gymnasiums = type(wrapper).step.__module__.startswith("gymnasium.")
    return isinstance(wrapper, gym.ActionWrapper) or not is_gymnasiums


def _alters_actions(wrapper: Any) -> bool:
    has_own_space = wrapper.action_space is not wrapper.env.action_space
    if isinstance(wrapper, gym.ActionWrapper):
        return True
    return has_own_space and wrapper.action_space != wrapper.env.action_space


def _is_wider(outer: gym.Space, inner: gym.Space) -> bool:
    if not (isinstance(outer, Box) and isinstance(inner, Box) and outer.shape == inner.shape):
        return False
    contains = (outer.low <= inner.low).all() and (outer.high >= inner.high).all()
    return bool(contains and ((outer.low < inner.low).any() or (outer.high > inner.high).any()))


def _usual_actions(space: gym.Space) -> list[np.ndarray]:
    actions = actions_of(space)
    return [actions.decode(np.full(actions.outputs, score)) for score in (-1, -0.3, 0.6, 1)]


def _keeps_usual_actions(wrapper: Any) -> bool:
    if wrapper.action_space != wrapper.env.action_space:
        return False
    usual = _usual_actions(wrapper.action_space)
    return all(np.array_equal(_ActionMap(wrapper).forward(action), action) for action in usual)


def _only_clips(wrapper: Any) -> bool:
    """Return whether a wrapper passes actions on as they are, or clipped within the bounds."""
    if not _handles_actions(wrapper):
        return True
    inner = wrapper.env.action_space
    forward = _ActionMap(wrapper).forward
    usual = _usual_actions(inner)
    width = usual[-1] - usual[0]
    lowest = forward(usual[0] - width)
    highest = forward(usual[-1] + width)
    if (lowest < inner.low).any() or (highest > inner.high).any():
        return False
    clipped = [action.clip(lowest, highest) for action in usual]
    return all(map(np.array_equal, map(forward, usual), clipped))


class Stepped(BaseException):
    """A stand-in was sent this action. No wrapper catches it, so its step ends there."""

    def __init__(self, action: Any) -> None:
        self.action = action


class StandIn(gym.Env):
    """Takes an environment's place under a copy of its wrapper.

    Args:
        real: The environment, whose spaces and other attributes it shows.
        script: The (observation, reward) pairs to give. Without it, `step` raises Stepped.
    """

    def __init__(self, real: Any, script: Iterator[tuple[Any, float]] | None = None) -> None:
        self._real = real
        self._script = script
        self.observation_space = real.observation_space
        self.action_space = real.action_space
        self.np_random = np.random.default_rng(0)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        assert self._script
        return next(self._script)[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        if not self._script:
            raise Stepped(action)
        return *next(self._script), False, False, {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = self._real.get_wrapper_attr(name)
        if self._script and callable(found):  # it could move a machine
            raise AttributeError(name)
        return found


def copy_of_wrapper(wrapper: Any, stand_in: StandIn) -> Any:
    """Return a copy of `wrapper` round `stand_in`. Raises if the wrapper cannot be copied."""
    copy = object.__new__(type(wrapper))
    replaced = {id(wrapper): copy, id(wrapper.env): stand_in, id(wrapper.unwrapped): stand_in}
    state = {name: x for name, x in vars(wrapper).items() if name not in REPLACED_ON_INSTANCES}
    vars(copy).update(deepcopy(state, replaced))
    return copy
