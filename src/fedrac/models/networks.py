"""Multilayer perceptrons. Outside a learner, each is one flat float32 vector."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

Layers = Sequence[tuple[Any, Any]]  # (weights [outputs, inputs], biases), NumPy's or JAX's


def forward(
    layers: Layers,
    inputs: Any,
    relu: Callable[[Any], Any] = lambda x: x.clip(0),
    product: Callable[[Any, Any], Any] = operator.matmul,
) -> Any:
    """A ReLU network on one input or on rows of them, with NumPy's arrays or JAX's.

    Inside, a sample is a column. A minibatch then fills the CPU's vectors whatever a layer's
    width, which makes the paper's deeper networks train a third faster.
    """
    units = inputs.T
    for depth, (weights, biases) in enumerate(layers):
        units = product(weights, relu(units) if depth else units)
        units += biases[:, None] if inputs.ndim == 2 else biases
    return units.T


class Network(NamedTuple):
    layers: Layers
    log_std: Any  # empty except in a Gaussian actor


@dataclass(frozen=True)
class Layout:
    """A flat vector holds each layer's weights and then its biases, and last any log_std."""

    widths: tuple[int, ...]
    stds: int = 0

    @property
    def size(self) -> int:
        return sum((inputs + 1) * outputs for inputs, outputs in pairwise(self.widths)) + self.stds

    def unpack(self, flat: Any) -> Network:
        layers = []
        for inputs, outputs in pairwise(self.widths):
            block, flat = flat[: (inputs + 1) * outputs], flat[(inputs + 1) * outputs :]
            layers.append((block[:-outputs].reshape(outputs, inputs), block[-outputs:]))
        return Network(layers, flat)
