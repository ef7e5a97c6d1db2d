"""A policy as an ONNX model: raw flattened observations in, valid actions out."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from fedrac.core.errors import import_extra
from fedrac.core.files import write_whole
from fedrac.core.spaces.actions import BoxActions, ChoiceActions, option_grid
from fedrac.core.version import __version__
from fedrac.models.policy import Policy

log = logging.getLogger("fedrac")

OPSET, IR_VERSION = 17, 8  # old enough for every runtime in use
INPUT, OUTPUT = "observations", "actions"

Tensor = tuple[np.dtype, tuple[int, ...]]  # its type and shape, less the batch


class _Chain:
    """A graph in which each node takes the last one's output, and constants."""

    def __init__(self) -> None:
        self.onnx = import_extra("onnx", "onnx")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def then(self, operator: str, *constants: np.ndarray, **attributes: Any) -> None:
        inputs = [self.nodes[-1].output[0] if self.nodes else INPUT]
        for constant in constants:
            inputs.append(f"constant_{len(self.constants)}")
            self.constants.append(self.onnx.numpy_helper.from_array(constant, inputs[-1]))
        output = f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, inputs, [output], **attributes))

    def cast(self, dtype: np.dtype) -> None:
        self.then("Cast", to=self.onnx.helper.np_dtype_to_tensor_dtype(dtype))

    def model(self, takes: Tensor, gives: Tensor) -> Any:
        helper = self.onnx.helper
        self.nodes[-1].output[0] = OUTPUT
        ends = [(INPUT, *takes), (OUTPUT, *gives)]
        first, last = (
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(t), ["batch", *s])
            for n, t, s in ends
        )
        return helper.make_model(
            helper.make_graph(self.nodes, "policy", [first], [last], self.constants),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="fedrac",
            producer_version=__version__,
        )


def export_onnx(policy: Policy, path: Path) -> None:
    chain = _Chain()
    mean, scale, limit = policy.normalise
    chain.then("Sub", mean)
    if mean.dtype != scale.dtype:
        log.warning(
            "This model takes float64 observations. One of them varies too little for its size, "
            "and float32 would lose it."
        )
        chain.cast(scale.dtype)
    chain.then("Div", scale)
    chain.then("Clip", np.asarray(-limit), limit)
    for index, (weights, biases) in enumerate(policy.layers):
        if index:
            chain.then(policy.network.activation.capitalize())
        chain.then("Gemm", weights, biases, transB=1)
    actions = policy.spaces.actions
    if isinstance(actions, BoxActions):
        _bound(chain, actions)
    else:
        _choose(chain, actions)
    chain.cast(actions.dtype)
    chain.then("Reshape", np.array([-1, *actions.shape], np.int64))
    model = chain.model((mean.dtype, mean.shape), (actions.dtype, actions.shape))
    chain.onnx.checker.check_model(model, full_check=True)
    write_whole(path, model.SerializeToString())


def _bound(chain: _Chain, actions: BoxActions) -> None:
    chain.cast(actions.low.dtype)
    chain.then("Mul", actions.scale)
    chain.then("Add", actions.centre)
    chain.then("Max", actions.low)
    chain.then("Min", actions.high)
    if actions.whole:
        chain.then("Round")


def _choose(chain: _Chain, actions: ChoiceActions) -> None:
    chain.then("Gather", option_grid(actions.choices)[0], axis=1)
    chain.then("ArgMax", axis=2, keepdims=0)
    chain.then("Add", actions.starts)
