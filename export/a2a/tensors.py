"""ONNX tensors that take NumPy's arithmetic, so that a formula for arrays also writes its graph."""

from typing import Any

import numpy as np
import onnx
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import helper, numpy_helper

OPERATORS = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
    np.matmul: "MatMul",
    np.minimum: "Min",
    np.maximum: "Max",
    np.absolute: "Abs",
    np.sqrt: "Sqrt",
    np.rint: "Round",
}


class Nodes:
    """The nodes and the constants of a graph that is being written. Every name starts with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def constant(self, values: Any, dtype: Any = np.float32) -> "Tensor":
        """Add a constant, and return it."""
        name = f"{self.prefix}constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return Tensor(self, name)

    def add(self, operator: str, *operands: Any, output: str | None = None, **attributes: Any) -> "Tensor":
        """Add a node, and return its output. An operand that is not a Tensor becomes a float32 constant."""
        inputs = [(each if isinstance(each, Tensor) else self.constant(each)).name for each in operands]
        output = output or f"{self.prefix}{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], f"{self.prefix}{len(self.nodes)}", **attributes))
        return Tensor(self, output)


class Tensor(NDArrayOperatorsMixin):
    """A tensor of a graph. Each operation on it adds a node."""

    def __init__(self, graph: Nodes, name: str) -> None:
        self.graph = graph
        self.name = name

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Any) -> "Tensor":
        return self.graph.add(OPERATORS[function], *operands)

    def reshape(self, *shape: int) -> "Tensor":
        """Return the tensor in another shape."""
        return self.graph.add("Reshape", self, self.graph.constant(shape, np.int64))

    def transpose(self, *order: int) -> "Tensor":
        """Return the tensor with its axes in another order."""
        return self.graph.add("Transpose", self, perm=order)

    def take(self, indices: Any, axis: int) -> "Tensor":
        """Return the slices at non-negative `indices` along an axis, as `np.take` does."""
        return self.graph.add("Gather", self, self.graph.constant(indices, np.int32), axis=axis)
