"""Read the actions that an environment allows, from info["action_mask"] or action_masks()."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fedrac.core.errors import BadInput
from fedrac.core.spaces.actions import ChoiceActions
from fedrac.core.spaces.masks import flat_mask, leaves_no_option
from fedrac.rollouts.steps import BadStep

Mask = np.ndarray | None  # a boolean for each of the network's outputs. None allows everything

NO_METHOD = (
    "The environment's action_masks is not a method, so it masks nothing. "
    'Write action_masks(), or put the mask in info["action_mask"].'
)


def mask_reader(env: Any, actions: ChoiceActions) -> Callable[[Any], Mask]:
    """From the `info` of a reset or a step to the next action's mask. Of two, both hold."""
    method = masking_method(env)

    def read(info: Any) -> Mask:
        given = info.get("action_mask") if isinstance(info, Mapping) else None
        legal = _checked(actions, given, 'info["action_mask"]')
        if method and (second := _checked(actions, method(), "action_masks()")) is not None:
            legal = second if legal is None else legal & second
        if legal is not None and (fault := leaves_no_option(actions, legal)):
            raise BadStep(
                f"its action mask {fault}, though the episode goes on. "
                "End the episode there, or allow an action that does nothing."
            )
        return legal

    return read


def masking_method(env: Any) -> Callable[[], Any] | None:
    return method if callable(method := _action_masks(env)) else None


def mask_warnings(env: Any) -> tuple[str, ...]:
    found = _action_masks(env)
    return () if found is None or callable(found) else (NO_METHOD,)


def _action_masks(env: Any) -> Any:
    """The outermost. Gymnasium's wrappers do not pass it on."""
    found = getattr(env, "action_masks", None)
    if found is None:
        with suppress(AttributeError):
            found = env.get_wrapper_attr("action_masks")
    return found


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
    """A row for each, or None if none is a mask."""
    if (one := next((mask for mask in masks if mask is not None), None)) is None:
        return None
    return np.array([np.ones_like(one) if mask is None else mask for mask in masks])
