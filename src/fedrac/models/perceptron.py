"""A multilayer perceptron, which is a network by itself and the end of each built-in one."""

import operator
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

import numpy as np

from fedrac.models.networks import BoundNetwork, Layers, Network

NO_INPUT = -1
THE_PAST = -2
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": lambda units: units.clip(0),
    "tanh": lambda units: units.__array_namespace__().tanh(units),
}


@dataclass(frozen=True)
class BuiltIn(Network):
    """One of fedrac's own networks. Its arrays are pairs, such as "0/weights" and "0/biases".

    Attributes:
        memory: The number of units that it remembers with, or 0.
    """

    activation: str = "relu"
    hidden_gain: float = field(default=2**0.5, compare=False)  # of the first weights
    memory: int = 0

    @abstractmethod
    def input_columns(self) -> dict[str, np.ndarray]:
        """Return, for each layer that sees the inputs, which input each of its columns follows.

        That is the input's number, THE_PAST for what a memory gives, or NO_INPUT for an image's
        feature. The last columns are always the last inputs.
        """


@dataclass(frozen=True)
class Perceptron(BuiltIn):
    """Fully connected layers, with an activation between them."""

    def input_columns(self) -> dict[str, np.ndarray]:
        return {"0": np.arange(self.inputs)}

    @property
    def widths(self) -> tuple[int, ...]:
        """Return the number of units in each layer, from the inputs to the outputs."""
        return self.inputs, *self.hidden, self.outputs

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for depth, (inputs, outputs) in enumerate(pairwise(self.widths)):
            shapes[f"{depth}/weights"] = (outputs, inputs)
            shapes[f"{depth}/biases"] = (outputs,)
        return shapes

    def initial_weights(
        self, rng: np.random.Generator, output_gain: float
    ) -> Mapping[str, np.ndarray]:
        """Return orthogonal weights and zero biases."""
        gains = [self.hidden_gain] * len(self.hidden) + [output_gain]
        weights = {}
        for depth, (inputs, outputs) in enumerate(pairwise(self.widths)):
            weights[f"{depth}/weights"] = gains[depth] * orthogonal(rng, outputs, inputs)
            weights[f"{depth}/biases"] = np.zeros(outputs)
        return weights

    def apply(
        self, weights: Mapping[str, Any], state: Any, inputs: Any, resets: Any
    ) -> tuple[Any, Any]:
        depths = range(len(self.hidden) + 1)
        layers = [(weights[f"{depth}/weights"], weights[f"{depth}/biases"]) for depth in depths]
        return forward(layers, inputs, ACTIVATIONS[self.activation]), state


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


def perceptron_of(layers: Layers, log_std: Any, activation: str = "relu") -> BoundNetwork:
    """Return the perceptron that has these `layers` of (weights, biases)."""
    *hidden, outputs = (len(biases) for _, biases in layers)
    first_weights, _ = layers[0]
    architecture = Perceptron(first_weights.shape[1], outputs, tuple(hidden), activation)
    return BoundNetwork(architecture, tuple(chain.from_iterable(layers)), log_std)


def orthogonal(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    """Return a random matrix whose rows, or whose columns if those are fewer, are orthonormal."""
    basis, triangle = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    basis *= np.sign(np.diag(triangle))  # QR's own choice of signs is not uniform
    return basis if rows >= columns else basis.T
