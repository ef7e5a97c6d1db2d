"""Find the images in an observation, and take their pixels out as bytes.

An image is no part of the flat observation, whose readings are floats with running statistics.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fedrac.core.spaces.observations import Description

SMALLEST_SIDE = 5
MAX_PIXELS = 1_000_000  # bytes, in all of an observation's images
Path = tuple[str | int, ...]


class Image(NamedTuple):
    """One image of an observation.

    Attributes:
        path: The keys and the places that lead to it.
        shape: As the environment gives it.
    """

    path: Path
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def axes(self) -> tuple[int, ...]:
        """Return the axes of its rows and its columns, and then those of colours or frames."""
        sides = _side_axes(self.shape)
        return *sides, *(axis for axis in range(len(self.shape)) if axis not in sides)

    @property
    def grid(self) -> tuple[int, int, int]:
        """Return its height, its width and its number of channels."""
        height, width, *others = (self.shape[axis] for axis in self.axes)
        return height, width, math.prod(others)


def is_image(shape: tuple[int, ...], dtype: Any) -> bool:
    """Return whether a Box holds bytes or booleans on a grid, with any colours and frames."""
    if np.dtype(dtype) not in (np.uint8, np.bool_) or not 2 <= len(shape) <= 4:
        return False
    return all(shape) and min(shape[axis] for axis in _side_axes(shape)) >= SMALLEST_SIDE


def images_in(space: Description, path: Path = ()) -> Iterator[Image]:
    """Yield the images of the described `space`, in Gymnasium's order."""
    if space["kind"] == "Image":
        yield Image(path, tuple(space["shape"]))
    parts = space.get("parts", ())
    for key, part in zip(space.get("keys", range(len(parts))), parts, strict=True):
        yield from images_in(part, (*path, key))


def pixels_of(images: tuple[Image, ...], observation: Any) -> np.ndarray:
    """Return the images' bytes end to end, or a row of them for each observation of a batch."""
    has_parts = bool(images[0].path)
    if has_parts and isinstance(observation, list) and isinstance(observation[0], Mapping | tuple):
        return np.stack([pixels_of(images, each) for each in observation])
    return np.concatenate([_bytes_of(image, observation) for image in images], axis=-1)


def _bytes_of(image: Image, observation: Any) -> np.ndarray:
    for key in image.path:
        if isinstance(observation, Mapping):
            observation = {str(name): part for name, part in observation.items()}[str(key)]
        else:
            observation = observation[key]
    array = np.asarray(observation)
    if image.shape not in (array.shape, array.shape[1:]):
        raise ValueError(f"expected an image of shape {image.shape}, not {array.shape}")
    with np.errstate(invalid="ignore"):
        pixels = array.astype(np.uint8, copy=False)
    if pixels is not array and (pixels != array).any():
        raise ValueError("an image's pixels are whole numbers from 0 to 255")
    return pixels.reshape(*array.shape[: -len(image.shape)], image.size)


def _side_axes(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the two neighbouring axes that are most like an image's sides.

    Those are two of one length, or else the two that span the most pixels.
    """

    def likeness(axis: int) -> tuple[bool, int]:
        height, width = shape[axis : axis + 2]
        return height == width >= SMALLEST_SIDE, height * width

    first = max(range(len(shape) - 1), key=likeness)
    return first, first + 1
