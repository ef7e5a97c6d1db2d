"""The built-in network for images: a small encoder for each, before a perceptron or a memory."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fedrac.core.spaces.images import Image
from fedrac.models.memory import Recurrent
from fedrac.models.networks import WithPixels
from fedrac.models.perceptron import NO_INPUT, BuiltIn, Perceptron, orthogonal

CHANNELS = 16
AT_A_TIME = 128  # images are encoded, so that a whole rollout's pixels are never floats at once
LARGEST_GRID = 16  # cells a side. A larger image is first cut into patches
LARGEST_FINE_GRID = 10  # on a larger one, the window moves by two cells
WINDOW = 3
LEAST_DEVIATION = 0.1  # of an image's pixels, so that a blank one is divided by something
PIXEL_LIMIT = 5.0  # in deviations
FEATURE_SIZE = 0.25  # Adam moves all of their hundreds of weights at once, so they are kept small
SUMMARIES = 2  # an image's mean and deviation, which standardising would otherwise lose


class Convolution(NamedTuple):
    """One layer of an encoder. Its weights have a row for each of CHANNELS."""

    name: str
    grid: tuple[int, int, int]  # of its input: height, width and channels
    window: tuple[int, int]
    stride: tuple[int, int]

    @property
    def output_grid(self) -> tuple[int, int, int]:
        """Return the grid that it gives. Zeros fill the last windows, so no pixel is left out."""
        sides = zip(self.grid, self.window, self.stride, strict=False)
        height, width = (math.ceil((side - size) / step) + 1 for side, size, step in sides)
        return height, width, CHANNELS

    @property
    def padding(self) -> tuple[int, int]:
        """Return the rows of zeros below the input, and the columns to its right."""
        sides = zip(self.grid, self.output_grid, self.window, self.stride, strict=False)
        below, right = ((cells - 1) * step + size - side for side, cells, size, step in sides)
        return below, right

    def windows(self, grids: Any) -> Any:
        """Return each window's numbers, as [samples, height, width, rows · columns · channels]."""
        xp = grids.__array_namespace__()
        height, width, _ = self.output_grid
        rows, columns = self.window
        down, across = self.stride
        if any(self.padding):
            grids = xp.pad(grids, [(0, 0), *((0, zeros) for zeros in self.padding), (0, 0)])
        if self.window == self.stride:
            patches = grids.reshape(len(grids), height, rows, width, -1)
            return patches.swapaxes(2, 3).reshape(len(grids), height, width, -1)
        shifted = [
            grids[:, row::down, column::across][:, :height, :width]
            for row in range(rows)
            for column in range(columns)
        ]
        return xp.concatenate(shifted, -1)


def encoder_of(image: Image, name: str) -> list[Convolution]:
    """Return the layers for an image: patches if it is large, and then one sliding window."""
    grid = image.grid
    layers = []
    if max(grid[:2]) > LARGEST_GRID:
        patch = math.ceil(grid[0] / LARGEST_GRID), math.ceil(grid[1] / LARGEST_GRID)
        layers.append(Convolution(f"{name}.patches", grid, patch, patch))
        grid = layers[0].output_grid
    stride = 1 if max(grid[:2]) <= LARGEST_FINE_GRID else 2
    return [*layers, Convolution(f"{name}.window", grid, (WINDOW, WINDOW), (stride, stride))]


def encoded_size(images: Iterable[Image]) -> int:
    """Return how many features the encoders make of these images."""
    return sum(math.prod(encoder_of(image, "")[-1].output_grid) + SUMMARIES for image in images)


@dataclass(frozen=True)
class Convolutional(BuiltIn):
    """A network whose inputs are `WithPixels`. `inputs` counts only their numbers.

    Attributes:
        images: Those whose pixels it gets, end to end.
        readings: How many of the numbers are readings. Any others are the context.
    """

    images: tuple[Image, ...] = ()
    readings: int = 0

    @cached_property
    def encoders(self) -> list[list[Convolution]]:
        return [encoder_of(image, f"image{place}") for place, image in enumerate(self.images)]

    @cached_property
    def core(self) -> Perceptron | Recurrent:
        """Return the network that takes the readings, the images' features and the context."""
        features = encoded_size(self.images)
        sizes = self.inputs + features, self.outputs, self.hidden, self.activation, self.hidden_gain
        if self.memory:
            return Recurrent(*sizes, self.memory, self.readings, actions=self.actions)
        return Perceptron(*sizes)

    def input_columns(self) -> dict[str, np.ndarray]:
        features = np.full(self.core.inputs - self.inputs, NO_INPUT)
        own = np.insert(np.arange(self.inputs), self.readings, features)
        columns = self.core.input_columns()
        return {layer: np.where(cores < 0, cores, own[cores]) for layer, cores in columns.items()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for layer in self._layers():
            shapes[f"{layer.name}/weights"] = (CHANNELS, math.prod(layer.window) * layer.grid[2])
            shapes[f"{layer.name}/biases"] = (CHANNELS,)
        return shapes | self.core.shapes()

    def initial_weights(
        self, rng: np.random.Generator, output_gain: float
    ) -> Mapping[str, np.ndarray]:
        weights = {}
        for layer in self._layers():
            shape = self.shapes()[f"{layer.name}/weights"]
            weights[f"{layer.name}/weights"] = orthogonal(rng, *shape)
            weights[f"{layer.name}/biases"] = np.zeros(CHANNELS)
        return {**weights, **self.core.initial_weights(rng, output_gain)}

    def initial_state(self, copies: int) -> np.ndarray:
        return self.core.initial_state(copies)

    def apply(
        self, weights: Mapping[str, Any], state: Any, inputs: Any, resets: Any
    ) -> tuple[Any, Any]:
        numbers, pixels = inputs
        parts = (slice(row, row + AT_A_TIME) for row in range(0, len(pixels), AT_A_TIME))
        encoded = [self.encode(weights, WithPixels(numbers[part], pixels[part])) for part in parts]
        features = encoded[0].__array_namespace__().concatenate(encoded)
        return self.core.apply(weights, state, features, resets)

    def after_action(self, state: Any, actions: Any) -> Any:
        return self.core.after_action(state, actions)

    def encode(self, weights: Mapping[str, Any], inputs: WithPixels) -> Any:
        """Return the core's inputs, a row for each sample."""
        numbers, pixels = inputs
        parts = [numbers[:, : self.readings]]
        start = 0
        for image, layers in zip(self.images, self.encoders, strict=True):
            grids, summaries = _standardised(image, pixels[:, start : start + image.size])
            for layer in layers:
                grids = layer.windows(grids) @ weights[f"{layer.name}/weights"].T
                grids = (grids + weights[f"{layer.name}/biases"]).clip(0)
            parts += [FEATURE_SIZE * part for part in (grids.reshape(len(grids), -1), *summaries)]
            start += image.size
        return parts[-1].__array_namespace__().concatenate([*parts, numbers[:, self.readings :]], 1)

    def _layers(self) -> Iterator[Convolution]:
        for layers in self.encoders:
            yield from layers


def _standardised(image: Image, pixels: Any) -> tuple[Any, list[Any]]:
    """Return each image in its own deviations from its own mean, and those two as logarithms.

    So a photograph and a grid of small codes are alike to the encoder, with no statistics to share.
    """
    xp = pixels.__array_namespace__()
    pixels = pixels.astype(np.float32)
    mean = pixels.mean(1, keepdims=True)
    centred = pixels - mean
    deviation = xp.sqrt((centred * centred).mean(1, keepdims=True))
    standard = (centred / xp.maximum(deviation, LEAST_DEVIATION)).clip(-PIXEL_LIMIT, PIXEL_LIMIT)
    grids = standard.reshape(-1, *image.shape).transpose(0, *(1 + axis for axis in image.axes))
    return grids.reshape(-1, *image.grid), [xp.log1p(mean), xp.log1p(deviation)]
