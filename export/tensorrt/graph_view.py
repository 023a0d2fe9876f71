"""An ONNX graph with the look-ups that TensorRT's rules and their repairs need."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from usct_edge.export.tensorrt import shapes


class GraphView:
    def __init__(self, model: onnx.ModelProto, largest: tuple[int, ...] | None) -> None:
        """`largest` is the largest frame's shape, for a graph whose frames may differ."""
        self.model, self.has_free_axes = model, largest is not None
        self.known = shapes.infer(model, largest)
        self.makers = {name: node for node in model.graph.node for name in node.output}
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.constants |= {n.output[0]: n.attribute[0].t for n in model.graph.node if n.op_type == "Constant"}

    def constant(self, node: onnx.NodeProto, position: int) -> NDArray[Any] | None:
        """Return the values of one of a node's inputs, or None if it has no such input or it is computed."""
        name = input_name(node, position)
        return numpy_helper.to_array(self.constants[name]) if name in self.constants else None

    def is_computed(self, node: onnx.NodeProto, position: int) -> bool:
        return input_name(node, position) not in ("", *self.constants)

    def add_constant(self, name: str, values: NDArray[Any]) -> str:
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name


def input_name(node: onnx.NodeProto, position: int) -> str:
    return node.input[position] if position < len(node.input) else ""


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)
