"""A policy as an ONNX model: raw flattened observations in, valid actions out."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np

from fedrac.core.errors import import_extra
from fedrac.core.files import write_atomic
from fedrac.core.spaces.actions import BoxActions, ChoiceActions, leaves_of, option_grid
from fedrac.core.spaces.context import LIMIT, SMALLEST, Category, Context
from fedrac.core.spaces.observations import column_names
from fedrac.core.version import __version__
from fedrac.models.perceptron import perceptron_in
from fedrac.models.policy import Policy

log = logging.getLogger("fedrac")

# old enough for every runtime in use
OPSET = 17
IR_VERSION = 8
FORMAT_VERSION = 1  # of the metadata
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)


class _Graph:
    """Each node takes the last one's output, and then constants or other outputs by name."""

    def __init__(self) -> None:
        self.onnx = import_extra("onnx", "onnx")
        self.inputs: list[Any] = []
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.outputs: list[Any] = []
        self.last = ""

    def take(self, name: str, dtype: np.dtype, size: int) -> str:
        """Go on from a new input."""
        self.inputs.append(self._batch(name, dtype, (size,)))
        self.last = name
        return name

    def then(self, operator: str, *others: np.ndarray | str, **attributes: Any) -> str:
        inputs = [self.last, *(x if isinstance(x, str) else self._constant(x) for x in others)]
        self.last = f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, inputs, [self.last], **attributes))
        return self.last

    def cast(self, dtype: np.dtype) -> str:
        return self.then("Cast", to=self.onnx.helper.np_dtype_to_tensor_dtype(dtype))

    def give(self, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> None:
        """Make the last node's result an output."""
        self.nodes[-1].output[0] = name
        self.outputs.append(self._batch(name, dtype, shape))

    def model(self) -> Any:
        helper = self.onnx.helper
        return helper.make_model(
            helper.make_graph(self.nodes, "policy", self.inputs, self.outputs, self.constants),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="fedrac",
            producer_version=__version__,
        )

    def _constant(self, array: np.ndarray) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(self.onnx.numpy_helper.from_array(array, name))
        return name

    def _batch(self, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> Any:
        kind = self.onnx.helper.np_dtype_to_tensor_dtype(dtype)
        return self.onnx.helper.make_tensor_value_info(name, kind, ["batch", *shape])


def export_onnx(policy: Policy, path: Path) -> None:
    """Write `policy` to `path` as an ONNX model, with the outputs "actions" and "valid"."""
    activation = perceptron_in(policy.network, "An ONNX model").activation
    graph = _Graph()
    actions = policy.spaces.actions
    _normalise(graph, policy)
    if policy.needs:
        _append_context(graph, policy.spaces.told)
    for index, (weights, biases) in enumerate(policy.layers):
        if index:
            graph.then(activation.capitalize())
        graph.then("Gemm", weights, biases, transB=1)
    if policy.spaces.masked:
        _mask(graph, actions.outputs)
    scores = graph.last
    for keys, plain, span in leaves_of(actions):
        graph.last = scores
        if keys:
            graph.then("Gather", np.arange(span.start, span.stop, dtype=np.int64), axis=1)
        _give_action(graph, plain, ".".join(map(str, ["actions", *keys])))
    _validate(graph, policy)
    model = graph.model()
    graph.onnx.helper.set_model_props(model, _metadata(policy))
    graph.onnx.checker.check_model(model, full_check=True)
    write_atomic(path, model.SerializeToString(), private=bool(policy.context))


def _give_action(graph: _Graph, actions: BoxActions | ChoiceActions, name: str) -> None:
    """Turn the last node's scores into valid actions, as the output `name`."""
    if isinstance(actions, BoxActions):
        _bound(graph, actions)
    else:
        _choose(graph, actions)
    graph.cast(actions.dtype)
    graph.then("Reshape", np.array([-1, *actions.shape], np.int64))
    graph.give(name, actions.dtype, actions.shape)


def _validate(graph: _Graph, policy: Policy) -> None:
    """Add the output "valid", which is false for each row on which `Policy.act` would raise."""
    checks = [_is_finite(graph, "observations", policy.normalise.mean.dtype)]
    if policy.needs:
        checks.append(_is_finite(graph, "context", FLOAT32))
    if isinstance(actions := policy.spaces.actions, ChoiceActions) and policy.spaces.masked:
        graph.last = "mask"
        graph.cast(FLOAT32)
        graph.then("Gather", option_grid(actions.choices)[0], axis=1)
        checks.append(graph.then("ReduceMax", axes=[2], keepdims=0))  # each choice has an option
    graph.last = checks[0]
    graph.then("Concat", *checks[1:], axis=1)
    graph.then("ReduceMin", axes=[1], keepdims=0)
    graph.cast(np.dtype(bool))
    graph.give("valid", np.dtype(bool), ())


def _is_finite(graph: _Graph, name: str, dtype: np.dtype) -> str:
    """Return a node that has 1 for each finite number of an input, and 0 for the others."""
    graph.last = name
    graph.then("Abs")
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
    }
    return {name: json.dumps(fact) for name, fact in facts.items()}


def _normalise(graph: _Graph, policy: Policy) -> None:
    mean, scale, limit = policy.normalise
    graph.take("observations", mean.dtype, mean.size)
    graph.then("Sub", mean)
    if mean.dtype != scale.dtype:
        log.warning(
            "This model takes float64 observations. One of them varies too little for its size, "
            "and float32 would lose it."
        )
        graph.cast(scale.dtype)
    graph.then("Div", scale)
    graph.then("Clip", np.asarray(-limit), limit)


def _append_context(graph: _Graph, context: Context) -> None:
    """Add the input "context": a number, or a category's place, for each parameter."""
    observations = graph.last
    encoded = []
    graph.take("context", FLOAT32, len(context.names))
    values = graph.cast(FLOAT64)
    for column, parameter in enumerate(context.parameters):
        graph.last = values
        graph.then("Gather", np.array([column], np.int64), axis=1)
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
    graph.last = observations
    graph.then("Concat", *encoded, axis=1)


def _mask(graph: _Graph, options: int) -> None:
    scores = graph.last
    graph.take("mask", np.dtype(bool), options)
    graph.then("Where", scores, np.array(-np.inf, FLOAT32))


def _bound(graph: _Graph, actions: BoxActions) -> None:
    graph.cast(actions.low.dtype)
    graph.then("Mul", actions.scale)
    graph.then("Add", actions.centre)
    graph.then("Max", actions.low)
    graph.then("Min", actions.high)
    if actions.is_integer:
        graph.then("Round")


def _choose(graph: _Graph, actions: ChoiceActions) -> None:
    graph.then("Gather", option_grid(actions.choices)[0], axis=1)
    graph.then("ArgMax", axis=2, keepdims=0)
    graph.then("Add", actions.starts)
