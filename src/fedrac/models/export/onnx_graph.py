"""Build an ONNX model one node at a time."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from fedrac.core.errors import import_extra
from fedrac.core.version import __version__

# old enough for every runtime in use
OPSET = 17
IR_VERSION = 8
FLOAT32 = np.dtype(np.float32)


class Graph:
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

    def at(self, name: str) -> Self:
        """Go on from an earlier node."""
        self.last = name
        return self

    def columns(self, start: int, stop: int) -> str:
        """Go on with some of the last node's columns."""
        return self.then("Slice", *(np.array([x], np.int64) for x in (start, stop, 1)))

    def joined(self, names: Sequence[str]) -> str:
        """Go on with these nodes' columns, side by side."""
        return self.at(names[0]).then("Concat", *names[1:], axis=1)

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
