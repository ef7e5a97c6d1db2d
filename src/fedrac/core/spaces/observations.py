"""Flatten raw observations as Gymnasium does, from a description of their space."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

Description = dict[str, Any]  # JSON: a "kind", named after Gymnasium's class, and its fields


def flat_size(space: Description) -> int:
    """Return how many numbers an observation of `space` has once it is flattened."""
    match space["kind"]:
        case "Box" | "MultiBinary":
            return math.prod(space["shape"])
        case "Discrete" | "MultiDiscrete":
            return sum(space["sizes"])
        case "Dict" | "Tuple":
            return sum(map(flat_size, space["parts"]))
        case "OneOf":
            return 1 + max(map(flat_size, space["parts"]))
        case "Text":
            return int(space["length"])
        case "Image":  # its pixels are kept apart
            return 0
    raise ValueError(f"unknown kind of space: {space['kind']}")


def column_names(space: Description, name: str = "observation") -> list[str]:
    """Name each number of a flat observation, as in "observation['speed'][0]"."""
    if space["kind"] in ("Dict", "Tuple"):
        parts = zip(space.get("keys", range(len(space["parts"]))), space["parts"], strict=True)
        return [each for key, part in parts for each in column_names(part, f"{name}[{key!r}]")]
    if space["kind"] == "Image":
        return []
    shape = space.get("shape", [flat_size(space)])
    cells = [f"{name}{list(index) or ''}" for index in np.ndindex(*shape)]
    if "sizes" not in space:
        return cells
    choices = zip(cells, space["starts"], space["sizes"], strict=True)
    return [f"{cell} == {start + n}" for cell, start, size in choices for n in range(size)]


def flatten(space: Description, observation: Any, dtype: Any = np.float32) -> np.ndarray:
    """Return one observation as a vector, or a batch of them as a matrix.

    A batch is a list of observations, or stacked as Gymnasium's vector environments stack them.
    An array of another shape will do, if it has as many numbers.
    """
    if not flat_size(space):
        return np.zeros(0, dtype)
    match space["kind"]:
        case "Box" | "MultiBinary":
            return _rows(space, observation).astype(dtype)
        case "Discrete" | "MultiDiscrete":
            return _one_hot(space, _rows(space, observation))
        case "Text" if isinstance(observation, str):
            codes = [space["characters"].index(character) for character in observation]
            padding = [len(space["characters"])] * (space["length"] - len(codes))
            return np.array(codes + padding, np.float32)
        case "OneOf" if np.isscalar(observation[0]):
            index, value = observation
            flat = flatten(space["parts"][index], value, dtype).ravel()
            padding = [flat[0]] * (flat_size(space) - 1 - len(flat))
            return np.array([index, *flat, *padding], dtype)
        case "Dict" if isinstance(observation, Mapping):
            named = {str(key): value for key, value in observation.items()}
            return _joined(space, [named[str(key)] for key in space["keys"]], dtype)
        case "Tuple" if not _is_list_of_tuples(observation):
            return _joined(space, observation, dtype)
        case "Dict" if not all(isinstance(item, Mapping) for item in observation):
            raise ValueError(f"expected a dict with the keys {space['keys']}")
    return np.stack([flatten(space, item, dtype) for item in observation])


def _is_list_of_tuples(observation: Any) -> bool:
    return isinstance(observation, list) and all(isinstance(item, tuple) for item in observation)


def _joined(space: Description, values: Any, dtype: Any) -> np.ndarray:
    parts = zip(space["parts"], values, strict=True)
    flats = [flatten(part, value, dtype) for part, value in parts if flat_size(part)]
    if any(flat.ndim == 1 for flat in flats):  # then a part of shape (1, n) is no batch either
        flats = [flat.reshape(flat.shape[-1]) for flat in flats]
    return np.concatenate(flats, axis=-1)


def _rows(space: Description, observation: Any) -> np.ndarray:
    array = np.asarray(observation)
    shape = tuple(space["shape"])
    size = math.prod(shape)
    is_batch = array.ndim > 0 and array.shape[1:] == shape
    if array.size == size and not is_batch:
        return array.reshape(size)
    if is_batch or (array.ndim > 1 and math.prod(array.shape[1:]) == size):
        return array.reshape(len(array), size)
    raise ValueError(f"expected shape {shape} or a batch of it, not {array.shape}")


def _one_hot(space: Description, values: np.ndarray) -> np.ndarray:
    sizes = np.array(space["sizes"])
    choices = values - np.array(space["starts"])
    if ((choices < 0) | (choices >= sizes) | (choices % 1 != 0)).any():
        raise ValueError(f"a value is outside the {space['kind']} space")
    flat = np.zeros((*values.shape[:-1], sizes.sum()), np.float32)
    np.put_along_axis(flat, choices.astype(int) + sizes.cumsum() - sizes, 1, axis=-1)
    return flat
