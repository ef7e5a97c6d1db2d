"""Multilayer perceptrons, and the normaliser of their inputs.

Outside a learner, each network is one flat float32 vector.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import numpy as np

Layers = Sequence[tuple[Any, Any]]  # (weights [outputs, inputs], biases), NumPy's or JAX's

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": lambda units: units.clip(0),
    "tanh": lambda units: units.__array_namespace__().tanh(units),
}

# JAX and the kernel both train with these.
ADAM: dict[str, Any] = {"b1": 0.9, "b2": 0.999, "eps": 1e-5}
IMPOSSIBLE = -1e9  # an illegal option's score: finite, so that 0 · log 0 is 0

LARGEST_FLOAT32_OFFSET = 2**15  # in deviations, where float32's steps are up to 0.4% of one


def forward(
    layers: Layers,
    inputs: Any,
    activate: Callable[[Any], Any] = ACTIVATIONS["relu"],
    product: Callable[[Any, Any], Any] = operator.matmul,
) -> Any:
    """Return the outputs for one input or for rows of them, with NumPy's arrays or JAX's.

    Inside, a sample is a column. A minibatch then fills the CPU's vectors whatever a layer's
    width, which makes the paper's deeper networks train a third faster.
    """
    units = inputs.T
    for depth, (weights, biases) in enumerate(layers):
        units = product(weights, activate(units) if depth else units)
        units += biases[:, None] if inputs.ndim == 2 else biases
    return units.T


@dataclass(frozen=True)
class Network:
    """A perceptron's weights. Calling it gives its outputs."""

    layers: Layers
    log_std: Any  # empty except in a Gaussian actor
    activation: str = "relu"

    def __call__(self, inputs: Any) -> Any:
        return forward(self.layers, inputs, ACTIVATIONS[self.activation])

    def with_last_inputs(self, values: Any) -> "Network":
        """Return the network of the other inputs, with these `values` in its first biases."""
        (weights, biases), *deeper = self.layers
        others = weights.shape[1] - len(values)
        first = weights[:, :others].copy(), biases + (weights[:, others:] * values).sum(1)
        return replace(self, layers=[first, *deeper])


class Part(NamedTuple):
    """Where one array lies in a flat vector: it is `flat[span].reshape(shape)`."""

    span: slice
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """A flat vector holds each layer's weights and then its biases, and last any log_std."""

    widths: tuple[int, ...]
    stds: int = 0
    activation: str = "relu"

    @property
    def size(self) -> int:
        return sum((inputs + 1) * outputs for inputs, outputs in pairwise(self.widths)) + self.stds

    @property
    def parts(self) -> dict[str, Part]:
        """Return the parts by name: "0/weights", "0/biases" and so on, and any "log_std"."""
        shapes: dict[str, tuple[int, ...]] = {}
        for depth, (inputs, outputs) in enumerate(pairwise(self.widths)):
            shapes |= {f"{depth}/weights": (outputs, inputs), f"{depth}/biases": (outputs,)}
        shapes |= {"log_std": (self.stds,)} if self.stds else {}
        ends = pairwise(accumulate(map(math.prod, shapes.values()), initial=0))
        return {name: Part(slice(*next(ends)), shape) for name, shape in shapes.items()}

    def unpack(self, flat: Any) -> Network:
        layers = []
        for inputs, outputs in pairwise(self.widths):
            block = flat[: (inputs + 1) * outputs]
            flat = flat[(inputs + 1) * outputs :]
            layers.append((block[:-outputs].reshape(outputs, inputs), block[-outputs:]))
        return Network(layers, flat, self.activation)


class Normaliser(NamedTuple):
    """Standardises observations, and clips them at ± `limit`."""

    mean: np.ndarray  # observations are centred in its dtype
    scale: np.ndarray
    limit: np.ndarray

    @classmethod
    def of(cls, mean: np.ndarray, scale: np.ndarray, limit: float) -> Self:
        precision = np.float64 if too_fine_for_float32(mean, scale) else np.float32
        return cls(mean.astype(precision), scale.astype(np.float32), np.array(limit, np.float32))

    def __call__(self, observations: Any) -> np.ndarray:
        centred = np.subtract(observations, self.mean, dtype=self.mean.dtype)
        centred = centred.astype(np.float32, copy=False)
        centred /= self.scale
        return centred.clip(-self.limit, self.limit, out=centred)


def too_fine_for_float32(mean: np.ndarray, deviation: np.ndarray) -> bool:
    """Return whether any reading varies so little, for its size, that float32 blurs it."""
    return bool((abs(mean) > LARGEST_FLOAT32_OFFSET * deviation).any())
