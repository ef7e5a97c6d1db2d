"""A policy as an ONNX model: raw flattened observations in, valid actions out."""

import json
import logging
from pathlib import Path
from typing import cast

import numpy as np

from fedrac.core.files import write_atomic
from fedrac.core.spaces.actions import BoxActions, ChoiceActions, leaves_of, option_grid
from fedrac.core.spaces.context import LIMIT, SMALLEST, Category, Context
from fedrac.core.spaces.observations import column_names
from fedrac.models.built_in import built_in_of
from fedrac.models.convolution import Convolutional
from fedrac.models.export.onnx_graph import FLOAT32, Graph
from fedrac.models.export.onnx_networks import (
    add_cell,
    add_encoders,
    add_perceptron,
    add_taken_action,
)
from fedrac.models.memory import Recurrent
from fedrac.models.policy import Policy

log = logging.getLogger("fedrac")

FORMAT_VERSION = 1  # of the metadata
FLOAT64 = np.dtype(np.float64)


def export_onnx(policy: Policy, path: Path) -> None:
    """Write `policy` to `path` as an ONNX model, with the outputs "actions" and "valid".

    With memory, it also takes "state" and gives "next_state". Under a bound on its correction, it
    takes "controller_action".
    """
    network = built_in_of(policy.network, "An ONNX model")
    weights = policy.network.weights
    graph = Graph()
    actions = policy.spaces.actions
    readings = _readings(graph, policy)
    controllers = _controllers_action(graph, policy) if policy.bound else ""
    if policy.spaces.correction:
        readings.append(graph.at(controllers).cast(policy.normalise.mean.dtype))
    inputs = [_normalised(graph, policy, readings)] if readings else []
    if isinstance(network, Convolutional):
        inputs += add_encoders(graph, network, weights)
        network = network.core
    if policy.needs:
        inputs += _context(graph, policy.spaces.told)
    graph.joined(inputs)
    state = add_cell(graph, network, weights) if isinstance(network, Recurrent) else []
    add_perceptron(graph, network, weights)
    if policy.spaces.masked:
        _mask(graph, actions.outputs)
    scores = graph.last
    for keys, plain, span in leaves_of(actions):
        graph.at(scores).columns(span.start, span.stop)
        if policy.bound:
            _give_bounded_action(graph, policy, controllers)
        else:
            _give_action(graph, plain, ".".join(map(str, ["actions", *keys])))
    is_valid = _validity(graph, policy)
    graph.then("Reshape", np.array([-1], np.int64))
    graph.give("valid", np.dtype(bool), ())
    if state:
        next_state = graph.joined([*state, *add_taken_action(graph.at(scores), actions)])
        graph.at(is_valid).then("Where", next_state, "state")
        graph.give("next_state", FLOAT32, (network.initial_state(1).size,))
    model = graph.model()
    graph.onnx.helper.set_model_props(model, _metadata(policy))
    graph.onnx.checker.check_model(model, full_check=True)
    write_atomic(path, model.SerializeToString(), private=bool(policy.context))


def _give_action(graph: Graph, actions: BoxActions | ChoiceActions, name: str) -> None:
    """Turn the last node's scores into valid actions, as the output `name`."""
    if isinstance(actions, BoxActions):
        _bound(graph, actions)
    else:
        _choose(graph, actions)
    _give(graph, actions, name)


def _give_bounded_action(graph: Graph, policy: Policy, controllers: str) -> None:
    """Turn the last node's scores into actions that are within the bound of the controller's."""
    actions = cast(BoxActions, policy.spaces.env_actions)
    _bound(graph, cast(BoxActions, policy.spaces.actions))
    graph.cast(actions.low.dtype)
    if limit := policy.spaces.correction:
        graph.then("Mul", limit * actions.scale)
        graph.then("Add", controllers)
    proposed = graph.last
    reach = cast(float, policy.bound) * actions.scale
    lowest = graph.at(controllers).then("Sub", reach)
    highest = graph.at(controllers).then("Add", reach)
    graph.at(proposed).then("Max", lowest, actions.low)
    graph.then("Min", highest, actions.high)
    _give(graph, actions, "actions")


def _give(graph: Graph, actions: BoxActions | ChoiceActions, name: str) -> None:
    graph.cast(actions.dtype)
    graph.then("Reshape", np.array([-1, *actions.shape], np.int64))
    graph.give(name, actions.dtype, actions.shape)


def _validity(graph: Graph, policy: Policy) -> str:
    """Return a column that is false for each row on which `Policy.act` would raise."""
    if policy.spaces.uncorrected.observation_size:
        checks = [_is_finite(graph, "observations", policy.normalise.mean.dtype)]
    else:
        graph.at("pixels").columns(0, 1)
        checks = [_is_finite(graph, graph.cast(FLOAT32), FLOAT32)]
    if policy.bound:
        dtype = cast(BoxActions, policy.spaces.env_actions).low.dtype
        checks.append(_is_finite(graph, "controller_action", dtype))
    if policy.needs:
        checks.append(_is_finite(graph, "context", FLOAT32))
    if isinstance(actions := policy.spaces.actions, ChoiceActions) and policy.spaces.masked:
        graph.at("mask").cast(FLOAT32)
        graph.then("Gather", option_grid(actions.choices)[0], axis=1)
        checks.append(graph.then("ReduceMax", axes=[2], keepdims=0))  # each choice has an option
    graph.joined(checks)
    graph.then("ReduceMin", axes=[1])
    return graph.cast(np.dtype(bool))


def _is_finite(graph: Graph, name: str, dtype: np.dtype) -> str:
    """Return a node that has 1 for each finite number of an input, and 0 for the others."""
    graph.at(name).then("Abs")
    graph.then("Less", np.array(np.inf, dtype))
    return graph.cast(FLOAT32)


def _metadata(policy: Policy) -> dict[str, str]:
    facts = {
        "format_version": FORMAT_VERSION,
        "columns": column_names(policy.spaces.observation),
        "observation_space": policy.spaces.observation,
        "action_space": policy.spaces.action,
        "context": policy.spaces.context if policy.needs else [],
        "mask": column_names(policy.spaces.action, "action") if policy.spaces.masked else [],
        "given": policy.context,
        "wrappers": policy.wrappers,
        "max_correction": policy.bound,
        "guard": policy.guard,
    }
    return {name: json.dumps(fact) for name, fact in facts.items()}


def _readings(graph: Graph, policy: Policy) -> list[str]:
    """Add the input "observations", unless the observation has only images."""
    size = policy.spaces.uncorrected.observation_size
    return [graph.take("observations", policy.normalise.mean.dtype, size)] if size else []


def _controllers_action(graph: Graph, policy: Policy) -> str:
    """Add the input "controller_action", flat, and clip it to the action's bounds."""
    actions = cast(BoxActions, policy.spaces.env_actions)
    graph.take("controller_action", actions.low.dtype, actions.outputs)
    graph.then("Max", actions.low)
    return graph.then("Min", actions.high)


def _normalised(graph: Graph, policy: Policy, readings: list[str]) -> str:
    mean, scale, limit = policy.normalise
    graph.joined(readings)
    graph.then("Sub", mean)
    if mean.dtype != scale.dtype:
        log.warning(
            "This model takes float64 observations. One of them varies too little for its size, "
            "and float32 would lose it."
        )
        graph.cast(scale.dtype)
    graph.then("Div", scale)
    return graph.then("Clip", np.asarray(-limit), limit)


def _context(graph: Graph, context: Context) -> list[str]:
    """Add the input "context", a number or a category's place for each parameter, and encode it."""
    encoded = []
    graph.take("context", FLOAT32, len(context.names))
    values = graph.cast(FLOAT64)
    for column, parameter in enumerate(context.parameters):
        graph.at(values).then("Gather", np.array([column], np.int64), axis=1)
        if isinstance(parameter, Category):
            graph.cast(np.dtype(np.int64))
            graph.then("Equal", np.arange(parameter.size, dtype=np.int64))
            encoded.append(graph.cast(FLOAT32))
            continue
        if parameter.log:
            graph.then("Max", np.array(SMALLEST))
            graph.then("Log")
        centre, slope = map(np.array, parameter.line)
        graph.then("Sub", centre)
        graph.then("Mul", slope)
        graph.cast(FLOAT32)
        encoded.append(graph.then("Clip", np.array(-LIMIT, FLOAT32), np.array(LIMIT, FLOAT32)))
    return encoded


def _mask(graph: Graph, options: int) -> None:
    scores = graph.last
    graph.take("mask", np.dtype(bool), options)
    graph.then("Where", scores, np.array(-np.inf, FLOAT32))


def _bound(graph: Graph, actions: BoxActions) -> None:
    graph.cast(actions.low.dtype)
    graph.then("Mul", actions.scale)
    graph.then("Add", actions.centre)
    graph.then("Max", actions.low)
    graph.then("Min", actions.high)
    if actions.is_integer:
        graph.then("Round")


def _choose(graph: Graph, actions: ChoiceActions) -> None:
    graph.then("Gather", option_grid(actions.choices)[0], axis=1)
    graph.then("ArgMax", axis=2, keepdims=0)
    graph.then("Add", actions.starts)
