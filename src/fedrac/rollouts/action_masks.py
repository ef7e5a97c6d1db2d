"""Read the actions that an environment allows, from info["action_mask"] or action_masks."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedrac.core.errors import BadInput
from fedrac.core.spaces.actions import ChoiceActions, flat_mask, leaves_no_option
from fedrac.rollouts.trajectory import BadStep
from fedrac.rollouts.wrappers import wrappers_of

NAME = "action_masks"

Mask = np.ndarray | None  # a boolean for each of the network's outputs. None allows everything


def mask_reader(env: Any, actions: ChoiceActions) -> Callable[[Any], Mask]:
    """Return a function from a reset's or a step's `info` to the next action's mask.

    Where the environment gives two masks, an action must pass both.
    """
    own_mask = _mask_attribute(env)

    def read(info: Any) -> Mask:
        given = info.get("action_mask") if isinstance(info, Mapping) else None
        legal = _checked(actions, given, 'info["action_mask"]')
        if (second := _checked(actions, own_mask(), "action_masks")) is not None:
            legal = second if legal is None else legal & second
        if legal is not None and (fault := leaves_no_option(actions, legal)):
            raise BadStep(
                f"its action mask {fault}, though the episode goes on. "
                "End the episode there, or allow an action that does nothing."
            )
        return legal

    return read


def refuse_masks(env: Any, info: Any) -> None:
    """Raise BadInput if an environment whose actions have parts gives a mask, as none is read."""
    if has_action_masks(env) or (isinstance(info, Mapping) and "action_mask" in info):
        raise BadInput(
            "Action masks do not work with Dict or Tuple actions. Use MultiDiscrete actions, or "
            "set population.action_masks = false to ignore the masks."
        )


def has_action_masks(env: Any) -> bool:
    """Return whether `env` or a wrapper has `action_masks`, in any form."""
    return any(_defines_masks(layer) for layer in _stack(env))


def _mask_attribute(env: Any) -> Callable[[], Any]:
    """Return a function that gives the outermost `action_masks` there is, or None.

    Gymnasium's wrappers do not pass it on, and an attribute may first be set in a reset.
    """
    stack = [
        (layer, _defines_masks(layer), getattr(layer, "__dict__", {})) for layer in _stack(env)
    ]

    def read() -> Any:
        for layer, is_defined, attributes in stack:
            if is_defined or NAME in attributes:
                found = getattr(layer, NAME)
                return found() if callable(found) else found
        return None

    return read


def _stack(env: Any) -> list[Any]:
    wrappers = wrappers_of(env)
    return [*wrappers, wrappers[-1].env] if wrappers else [env]


def _defines_masks(layer: Any) -> bool:
    if hasattr(type(layer), NAME):  # a property may fail before the first reset
        return True
    return hasattr(layer, NAME)


def _checked(actions: ChoiceActions, mask: Any, source: str) -> Mask:
    if mask is None:
        return None
    try:
        legal = flat_mask(actions, mask)
        if legal.size != actions.outputs:
            raise ValueError("should be one mask, not a batch")
    except ValueError as error:
        shown = f"{mask.tolist()}" if isinstance(mask, np.ndarray) else reprlib.repr(mask)
        raise BadInput(
            f"The environment's {source} {error}, and is {shown:.100}. "
            "Mend it, or set population.action_masks = false."
        ) from None
    return legal.ravel()


def stacked_masks(masks: Sequence[Mask]) -> Mask:
    """Return the masks as rows of one array, or None if none of them is a mask."""
    if (one := next((mask for mask in masks if mask is not None), None)) is None:
        return None
    return np.array([np.ones_like(one) if mask is None else mask for mask in masks])
