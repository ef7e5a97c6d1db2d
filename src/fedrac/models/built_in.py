"""Choose among the built-in networks, and change one in the ways that all of them allow."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedrac.core.errors import BadInput
from fedrac.core.spaces import Spaces
from fedrac.models.convolution import Convolutional
from fedrac.models.memory import Recurrent
from fedrac.models.networks import BoundNetwork
from fedrac.models.perceptron import BuiltIn, Perceptron


def built_in_network(
    spaces: Spaces, outputs: int, hidden: tuple[int, ...], memory: int, **settings: Any
) -> BuiltIn:
    """Return a perceptron, with an encoder before it for any images, and with any `memory`.

    Args:
        spaces: Say what it sees.
        outputs: The number of its outputs.
        hidden: The widths of the perceptron's hidden layers.
        memory: The number of units that it remembers with, or 0.
        settings: Its `activation` and its `hidden_gain`.
    """
    sizes = spaces.input_size, outputs, hidden
    if not (spaces.images or memory):
        return Perceptron(*sizes, **settings)
    settings |= {"readings": spaces.observation_size, "actions": spaces.actions.outputs}
    if spaces.images:
        return Convolutional(*sizes, memory=memory, images=spaces.images, **settings)
    return Recurrent(*sizes, memory=memory, **settings)


def built_in_of(network: BoundNetwork, purpose: str) -> BuiltIn:
    """Return the architecture of `network`, or raise BadInput if it is a user's own.

    Args:
        network: Any network.
        purpose: What needs a built-in network, as the subject of a sentence.
    """
    if not isinstance(network.architecture, BuiltIn):
        raise BadInput(f"{purpose} needs a built-in network, and not a network.module.")
    return network.architecture


def with_last_inputs(network: BoundNetwork, values: np.ndarray) -> BoundNetwork:
    """Return the network of the other inputs, with these `values` in the biases that they met."""
    architecture = built_in_of(network, "A context")
    weights = dict(network.weights)
    for layer in architecture.input_columns():
        others, last = np.hsplit(weights[f"{layer}/weights"], [-len(values)])
        weights[f"{layer}/weights"] = others.copy()
        weights[f"{layer}/biases"] = weights[f"{layer}/biases"] + (last * values).sum(1)
    narrower = replace(architecture, inputs=architecture.inputs - len(values))
    return BoundNetwork(narrower, tuple(weights.values()), network.log_std)


def silenced(network: BoundNetwork) -> BoundNetwork:
    """Return a built-in network with the inputs and outputs of `network`, which gives zeros."""
    architecture = network.architecture
    if not isinstance(architecture, BuiltIn):
        architecture = Perceptron(architecture.inputs, architecture.outputs)
    zeros = tuple(np.zeros(shape, np.float32) for shape in architecture.shapes().values())
    return BoundNetwork(architecture, zeros, np.zeros_like(network.log_std))
