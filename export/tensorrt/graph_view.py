"""An ONNX graph with the look-ups that TensorRT's rules and their repairs need."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from usct_edge.export.tensorrt import shapes


class GraphView:
    """An ONNX model with its tensors' types and shapes, producer nodes and constants, each by tensor name."""

    def __init__(self, model: onnx.ModelProto, largest: tuple[int, ...] | None) -> None:
        """`largest` is the largest input shape of a graph with dynamic axes, or None if its shape is fixed."""
        self.model = model
        self.has_free_axes = largest is not None
        self.known = shapes.infer(model, largest)
        self.producers = {name: node for node in model.graph.node for name in node.output}
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.constants |= {n.output[0]: n.attribute[0].t for n in model.graph.node if n.op_type == "Constant"}

    def constant(self, node: onnx.NodeProto, position: int) -> NDArray[Any] | None:
        """Return the values of one of a node's inputs, or None if it has no such input or it is computed."""
        name = input_name(node, position)
        return numpy_helper.to_array(self.constants[name]) if name in self.constants else None

    def is_computed(self, node: onnx.NodeProto, position: int) -> bool:
        """Return whether the node has an input at this position that is not a constant."""
        return input_name(node, position) not in ("", *self.constants)

    def add_constant(self, name: str, values: NDArray[Any]) -> str:
        """Add an initializer to the model, and return its name."""
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name


def input_name(node: onnx.NodeProto, position: int) -> str:
    """Return the name of the node's input at this position, or "" if it has none."""
    return node.input[position] if position < len(node.input) else ""


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    """Return the value of the node's attribute, or `default` if it is not set."""
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)
