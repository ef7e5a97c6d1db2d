"""The built-in networks as ONNX nodes. Each function mirrors one of `models/`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedrac.core.spaces.actions import Actions, input_limits, option_grid
from fedrac.core.spaces.images import Image
from fedrac.models.convolution import (
    CHANNELS,
    FEATURE_SIZE,
    LEAST_DEVIATION,
    PIXEL_LIMIT,
    Convolution,
    Convolutional,
)
from fedrac.models.export.onnx_graph import FLOAT32, Graph
from fedrac.models.memory import CHANGE_GAIN, CHANGE_SIZE, Recurrent
from fedrac.models.perceptron import BuiltIn

Weights = Mapping[str, Any]


def add_perceptron(graph: Graph, network: BuiltIn, weights: Weights) -> None:
    """Go on from the last node through the fully connected layers that end `network`."""
    for depth in range(len(network.hidden) + 1):
        if depth:
            graph.then(network.activation.capitalize())
        graph.then("Gemm", weights[f"{depth}/weights"], weights[f"{depth}/biases"], transB=1)


def add_encoders(graph: Graph, network: Convolutional, weights: Weights) -> list[str]:
    """Add the input "pixels", and return the nodes that hold the images' features."""
    graph.take("pixels", np.dtype(np.uint8), sum(image.size for image in network.images))
    pixels = graph.cast(FLOAT32)
    features = []
    start = 0
    for image, layers in zip(network.images, network.encoders, strict=True):
        graph.at(pixels).columns(start, start + image.size)
        summaries = _standardise(graph, image)
        for layer in layers:
            _convolve(graph, layer, weights)
        graph.then("Transpose", perm=[0, 2, 3, 1])
        graph.joined([graph.then("Flatten"), *summaries])
        features.append(graph.then("Mul", _number(FEATURE_SIZE)))
        start += image.size
    return features


def add_cell(graph: Graph, cell: Recurrent, weights: Weights) -> list[str]:
    """Add the input "state", and go on from the network's inputs to those of its perceptron.

    Returns:
        The nodes of the next state, but for the action that ends it.
    """
    inputs = graph.last
    size = cell.initial_state(1).size
    end = cell.memory + cell.readings
    state = graph.take("state", FLOAT32, size)
    units = graph.at(state).columns(0, cell.memory)
    last_readings = graph.at(state).columns(cell.memory, end)
    has_begun = graph.at(state).columns(end, end + 1)
    earlier = graph.at(state).columns(end + 1, size - cell.actions)
    last_action = graph.at(state).columns(size - cell.actions, size)

    readings = graph.at(inputs).columns(0, cell.readings)
    graph.then("Sub", last_readings)
    graph.then("Mul", has_begun)
    magnified = graph.then("Mul", _number(CHANGE_GAIN))
    graph.then("Mul", magnified)
    graph.then("Add", _number(1))
    graph.then("Sqrt")
    root = graph.then("Sqrt")
    graph.at(magnified).then("Div", root)
    changes = graph.then("Mul", _number(CHANGE_SIZE))
    graph.at(has_begun).then("Neg")
    is_first = graph.then("Add", _number(1))
    features = graph.joined([changes, last_action, earlier, is_first, inputs])

    sums = graph.then("Gemm", weights["memory/weights"], weights["memory/biases"], transB=1)
    graph.columns(0, cell.memory)
    gate = graph.then("Sigmoid")
    graph.at(sums).columns(cell.memory, 2 * cell.memory)
    graph.then("Tanh")
    graph.then("Sub", units)
    graph.then("Mul", gate)
    next_units = graph.then("Add", units)

    ones = graph.at(has_begun).then("Max", _number(1))
    next_earlier = graph.at(features).columns(0, cell.earlier)
    graph.joined([next_units, features])
    return [next_units, readings, ones, next_earlier]


def add_taken_action(graph: Graph, actions: Actions) -> list[str]:
    """Return the nodes that hold the last node's scores as `action_encoder` gives their action."""
    scores = graph.last
    taken = []
    if actions.stds:
        limits = input_limits(actions)
        graph.columns(0, actions.stds)
        graph.then("Max", -limits)
        taken.append(graph.then("Min", limits))
    places: Any = option_grid(actions.choices)[0] if actions.choices else []
    for size, options in zip(actions.choices, places, strict=True):
        graph.at(scores).then("Gather", actions.stds + options, axis=1)
        graph.then("ArgMax", axis=1)
        graph.then("Equal", np.arange(size, dtype=np.int64))
        taken.append(graph.cast(FLOAT32))
    return taken


def _standardise(graph: Graph, image: Image) -> list[str]:
    """Go on from flat pixels to a standard grid, channels first. Return its summaries' nodes."""
    pixels = graph.last
    mean = graph.then("ReduceMean", axes=[1])
    centred = graph.at(pixels).then("Sub", mean)
    graph.then("Mul", centred)
    graph.then("ReduceMean", axes=[1])
    deviation = graph.then("Sqrt")
    summaries = []
    for summary in (mean, deviation):
        graph.at(summary).then("Add", _number(1))
        summaries.append(graph.then("Log"))
    scale = graph.at(deviation).then("Max", _number(LEAST_DEVIATION))
    graph.at(centred).then("Div", scale)
    graph.then("Clip", _number(-PIXEL_LIMIT), _number(PIXEL_LIMIT))
    graph.then("Reshape", np.array([-1, *image.shape], np.int64))
    rows, columns, *channels = (1 + axis for axis in image.axes)
    graph.then("Transpose", perm=[0, *channels, rows, columns])
    height, width, depth = image.grid
    graph.then("Reshape", np.array([-1, depth, height, width], np.int64))
    return summaries


def _convolve(graph: Graph, layer: Convolution, weights: Weights) -> None:
    filters = weights[f"{layer.name}/weights"].reshape(CHANNELS, *layer.window, -1)
    biases = weights[f"{layer.name}/biases"]
    pads = [0, 0, *layer.padding]
    graph.then("Conv", filters.transpose(0, 3, 1, 2), biases, strides=layer.stride, pads=pads)
    graph.then("Relu")


def _number(value: float) -> np.ndarray:
    return np.array(value, np.float32)
