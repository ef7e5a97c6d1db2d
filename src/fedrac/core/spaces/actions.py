"""Turn a network's outputs into actions, among the options that a mask allows.

Sampling is the same for every kind of action: add noise to the outputs, then decode them. The
noise is Gaussian for a Box, and Gumbel for choices, where the largest score is a softmax sample.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fedrac.core.recurrence import accumulate
from fedrac.core.spaces.observations import Description

# Bounds this far from their centre stand for "unbounded", unless a space says that they are "real".
WIDEST_RANGE = 1e9
WIDEST_REAL_RANGE = 1e18  # past any physical unit, and short of the largest int64
LARGEST_INPUT = 5.0  # at which an action without bounds is clipped, where a network sees it


class BoxActions:
    """Outputs of −1 and 1 are a bounded dimension's ends; an unbounded one is not rescaled."""

    choices: tuple[int, ...] = ()

    def __init__(self, space: Description) -> None:
        self.shape = tuple(space["shape"])
        self.dtype = np.dtype(space["dtype"])
        self.is_integer = self.dtype.kind != "f"
        exact: Any = np.float32 if self.dtype == np.float32 else np.float64
        self.low = np.array([-np.inf if x is None else x for x in space["low"]], exact)
        self.high = np.array([np.inf if x is None else x for x in space["high"]], exact)
        self.outputs = len(self.low)
        self.stds = self.outputs
        half = self.high / 2 - self.low / 2
        self.bounded = bounded = half < (WIDEST_REAL_RANGE if space.get("real") else WIDEST_RANGE)
        self.scale = np.where(bounded, half, 1).astype(exact)
        nearest_to_zero = np.clip(0, self.low, self.high)
        self.centre = (
            np.where(bounded, self.low, nearest_to_zero) + np.where(bounded, half, 0)
        ).astype(exact)
        self._rescales = bool((self.scale != 1).any() or self.centre.any())
        self._ready = self.dtype == exact and self.shape == (self.outputs,)

    def noise(self, rng: np.random.Generator, steps: int, correlation: float) -> np.ndarray:
        """Standard normal at every step: εₜ = ρ·εₜ₋₁ + √(1 − ρ²)·ξₜ."""
        noise = rng.standard_normal((steps, self.outputs))
        if correlation:
            noise[1:] *= np.sqrt(1 - correlation**2)
            noise = accumulate(noise, correlation)
        return noise.astype(np.float32)

    def raw_actions(self, scores: np.ndarray) -> np.ndarray:
        """Return what the policy's distribution drew: the action before rescaling and clipping."""
        return scores

    def decode(self, scores: np.ndarray) -> np.ndarray:
        """Return the environment's action for the network's outputs, within its bounds."""
        if self._rescales:
            scores = scores * self.scale + self.centre
        action = np.minimum(np.maximum(scores, self.low), self.high)
        if self._ready:
            return action
        if self.is_integer:
            action = np.rint(action)
        return action.astype(self.dtype).reshape(scores.shape[:-1] + self.shape)

    def encode(self, flat: np.ndarray) -> np.ndarray:
        """Return the network's outputs that give a `flat` action, or each row of several."""
        return (flat - self.centre) / np.where(self.scale > 0, self.scale, 1)

    def corrected(self, controllers: np.ndarray, correction: Any) -> np.ndarray:
        """Return the controller's flat action plus a `correction`, in halves of the range."""
        return controllers + self.scale * correction

    def kept_near(self, controllers: np.ndarray, flat: np.ndarray, bound: float) -> np.ndarray:
        """Return the nearest valid action to `flat` that is within `bound` of the controller's."""
        reach = bound * self.scale
        near = np.minimum(np.maximum(flat, controllers - reach), controllers + reach)
        action = np.minimum(np.maximum(near, self.low), self.high).astype(self.dtype)
        return action.reshape(flat.shape[:-1] + self.shape)


class ChoiceActions:
    """Discrete, MultiDiscrete and MultiBinary: independent choices, with one score an option."""

    stds = 0  # how many of the outputs are numbers, each with a noise of its own

    def __init__(self, space: Description) -> None:
        self.shape = tuple(space["shape"])
        self.dtype = np.dtype(space["dtype"])
        self.choices: tuple[int, ...] = tuple(space["sizes"])
        self.starts = np.array(space["starts"], np.int64)
        self.outputs = sum(self.choices)

    def noise(self, rng: np.random.Generator, steps: int, correlation: float) -> np.ndarray:
        return rng.gumbel(size=(steps, self.outputs)).astype(np.float32)

    def raw_actions(self, scores: np.ndarray) -> np.ndarray:
        """Return the winning option of each choice, counted from 0."""
        return scores[..., option_grid(self.choices)[0]].argmax(-1)

    def decode(self, scores: np.ndarray) -> np.ndarray:
        """Return the environment's action for the network's outputs."""
        action = (self.raw_actions(scores) + self.starts).astype(self.dtype)
        return action.reshape(scores.shape[:-1] + self.shape)[()]

    def encode(self, flat: np.ndarray) -> np.ndarray:
        """Return the options of a `flat` action, or of each row of several, counted from 0."""
        return flat - self.starts


class Leaf(NamedTuple):
    """One of the plain spaces within a Dict or a Tuple of actions."""

    path: tuple[str | int, ...]  # the keys and the places that lead to it
    actions: BoxActions | ChoiceActions
    span: slice  # of the network's outputs


class MixedActions:
    """A Dict or a Tuple of actions. The outputs hold all of its numbers, and then all options.

    Attributes:
        leaves: Its plain spaces, in Gymnasium's order.
        bounded: Whether each number has bounds.
    """

    def __init__(self, space: Description) -> None:
        self._space = space
        found = list(_plain_spaces(space, ()))
        boxes = [each for _, each in found if isinstance(each, BoxActions)]
        self.stds = sum(box.outputs for box in boxes)
        self.bounded = np.array([flag for box in boxes for flag in box.bounded], bool)
        self.choices = tuple(size for _, each in found for size in each.choices)
        self.outputs = self.stds + sum(self.choices)
        self.leaves = []
        next_free = {BoxActions: 0, ChoiceActions: self.stds}
        for path, actions in found:
            start = next_free[type(actions)]
            next_free[type(actions)] += actions.outputs
            self.leaves.append(Leaf(path, actions, slice(start, start + actions.outputs)))

    def noise(self, rng: np.random.Generator, steps: int, correlation: float) -> np.ndarray:
        noise = np.empty((steps, self.outputs), np.float32)
        for _, actions, span in self.leaves:
            noise[:, span] = actions.noise(rng, steps, correlation)
        return noise

    def raw_actions(self, scores: np.ndarray) -> np.ndarray:
        """Return the numbers as they were drawn, and then the winning option of each choice."""
        numbers = scores[..., : self.stds]
        if not self.choices:
            return numbers
        options = scores[..., self.stds :][..., option_grid(self.choices)[0]].argmax(-1)
        if not self.stds:
            return options
        xp: Any = scores.__array_namespace__()
        return xp.concatenate([numbers, options], axis=-1, dtype=np.float32)

    def decode(self, scores: np.ndarray) -> Any:
        """Return the environment's action for the network's outputs. A batch gives a list."""
        if scores.ndim > 1:
            return [self.decode(row) for row in scores]
        plain = (actions.decode(scores[span]) for _, actions, span in self.leaves)
        return _nested(self._space, plain)


Actions = BoxActions | ChoiceActions | MixedActions


def actions_in(space: Description) -> Actions:
    """Return what turns a network's outputs into actions of the described `space`."""
    return MixedActions(space) if "parts" in space else _plain_actions(space)


def leaves_of(actions: Actions) -> list[Leaf]:
    """Return the plain spaces within `actions`. One that is plain itself has an empty path."""
    if isinstance(actions, MixedActions):
        return actions.leaves
    return [Leaf((), actions, slice(0, actions.outputs))]


def input_limits(actions: Actions) -> np.ndarray:
    """Return the size at which each of an action's numbers is clipped, where a network sees it."""
    bounded = np.zeros(0, bool) if isinstance(actions, ChoiceActions) else actions.bounded
    return np.where(bounded, 1, LARGEST_INPUT).astype(np.float32)


def action_encoder(actions: Actions) -> Callable[[Any], Any]:
    """Return a function from rows of raw actions, NumPy's or JAX's, to a network's inputs.

    Those are the numbers within their bounds, and then a 1 for each option that was chosen.
    """
    limits = input_limits(actions)
    choice_of_option = actions.stds + np.repeat(np.arange(len(actions.choices)), actions.choices)
    options = np.array([option for size in actions.choices for option in range(size)])

    def encode(raw_actions: Any) -> Any:
        xp = raw_actions.__array_namespace__()
        numbers = xp.minimum(xp.maximum(raw_actions[:, : actions.stds], -limits), limits)
        if not actions.choices:
            return numbers
        chosen = raw_actions[:, choice_of_option] == options
        return xp.concatenate([numbers, chosen], 1).astype(np.float32)

    return encode


def _plain_actions(space: Description) -> BoxActions | ChoiceActions:
    return BoxActions(space) if space["kind"] == "Box" else ChoiceActions(space)


def _plain_spaces(
    space: Description, path: tuple[str | int, ...]
) -> Iterator[tuple[tuple[str | int, ...], BoxActions | ChoiceActions]]:
    if "parts" not in space:
        yield path, _plain_actions(space)
        return
    keys = space.get("keys", range(len(space["parts"])))
    for key, part in zip(keys, space["parts"], strict=True):
        yield from _plain_spaces(part, (*path, key))


def _nested(space: Description, plain: Iterator[Any]) -> Any:
    """Return the next of the `plain` actions, in the dicts and the tuples of `space`."""
    if "parts" not in space:
        return next(plain)
    parts = [_nested(part, plain) for part in space["parts"]]
    return dict(zip(space["keys"], parts, strict=True)) if "keys" in space else tuple(parts)


@lru_cache
def option_grid(choices: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return each option's place among the outputs, one choice a row, and which cells are real.

    Short rows are padded with their first option, which an argmax then never prefers.
    """
    sizes = np.array(choices)[:, None]
    options = np.arange(sizes.max())
    real = options < sizes
    return sizes.cumsum(0) - sizes + options * real, real


def softmax(scores: np.ndarray) -> np.ndarray:
    """Return one choice's probabilities in float64. Importing SciPy's would slow each start."""
    weights = np.exp(scores.astype(np.float64) - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def flat_mask(actions: ChoiceActions, mask: Any) -> np.ndarray:
    """Return a boolean for each of the network's outputs, or rows of them, or raise ValueError.

    A mask has every choice's options end to end, as Stable-Baselines3's has, or is a sequence
    with an array for each choice, as Gymnasium's is.
    """
    flat = _end_to_end(actions, mask)
    if flat is None or flat.ndim > 2:
        each = f", or arrays of {list(actions.choices)}" if len(actions.choices) > 1 else ""
        raise ValueError(f"should have one value for each of {actions.outputs} options{each}")
    legal = flat.astype(bool)
    if flat.dtype != bool and (flat != legal).any():
        raise ValueError("should hold only 1 or True for a legal option, and 0 or False")
    return legal


def leaves_no_option(actions: ChoiceActions, legal: np.ndarray) -> str | None:
    """Describe the fault if a flat mask forbids every option of a choice, or return None."""
    if len(actions.choices) == 1:
        return None if legal.any(-1).all() else "allows no action"
    has_one = np.logical_or.reduceat(legal, np.cumsum([0, *actions.choices[:-1]]), axis=-1)
    return None if has_one.all() else f"allows no option of choice {np.nonzero(~has_one)[-1][0]}"


def masked(scores: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
    """Return scores with which no illegal option can win, whatever noise they get."""
    return scores if legal is None else np.where(legal, scores, np.float32(-np.inf))


def _end_to_end(actions: ChoiceActions, mask: Any) -> np.ndarray | None:
    if (array := _numbers(mask)) is not None and array.shape[-1:] == (actions.outputs,):
        return array
    try:
        parts = [mask]
        for _ in actions.shape:  # Gymnasium nests them as deeply as the space's shape
            parts = [part for group in parts for part in group]
        arrays = [array for part in parts if (array := _numbers(part)) is not None]
        fits = [array.shape[-1:] for array in arrays] == [(size,) for size in actions.choices]
        return np.concatenate(arrays, axis=-1) if fits and len(arrays) == len(parts) else None
    except (TypeError, ValueError):
        return None


def _numbers(mask: Any) -> np.ndarray | None:
    try:
        array = np.asarray(mask)
    except ValueError:  # its parts differ in length
        return None
    return array if array.dtype.kind in "biuf" else None
