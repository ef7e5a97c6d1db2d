"""Action masks: which options of each choice are legal now."""

from typing import Any

import numpy as np

from fedrac.core.spaces.actions import ChoiceActions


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
