"""Inference of the type and shape of every tensor in an ONNX graph, for one input shape."""

import math
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

LARGEST_SHAPE_TENSOR = 64  # TensorRT's own limit, in elements


class TensorInfo(NamedTuple):
    """A tensor's ONNX element type and its static shape."""

    element_type: int
    shape: tuple[int, ...]

    @property
    def volume(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


def infer(model: onnx.ModelProto, frame_shape: tuple[int, ...] | None = None) -> dict[str, TensorInfo]:
    """Return each tensor's type and shape, by name. A tensor whose shape depends on the data is left out.

    ONNX's own inference stops at the first division of a size, so the small tensors that hold sizes are computed here.
    """
    graph = model.graph
    types = {value.name: value.type for value in graph.input}
    types |= {t.name: helper.make_tensor_type_proto(t.data_type, t.dims) for t in graph.initializer}
    if frame_shape is not None:
        types[graph.input[0].name] = helper.make_tensor_type_proto(TensorProto.FLOAT, frame_shape)
    values = {t.name: t for t in graph.initializer if math.prod(t.dims) <= LARGEST_SHAPE_TENSOR}
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    for node in graph.node:
        inputs = [name for name in node.input if name]
        if node.domain or not onnx.defs.has(node.op_type) or not types.keys() >= set(inputs):
            continue
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opset),
            node,
            {name: types[name] for name in inputs},
            {name: values[name] for name in inputs if name in values},
            opset_imports=list(model.opset_import),
        )
        types |= {name: value_type for name, value_type in found.items() if _shape(value_type) is not None}
        if all(name in types and math.prod(_shape(types[name]) or ()) <= LARGEST_SHAPE_TENSOR for name in node.output):
            values |= _constant_outputs(node, types, values, opset)
    shapes = ((name, value_type.tensor_type.elem_type, _shape(value_type)) for name, value_type in types.items())
    return {name: TensorInfo(element_type, shape) for name, element_type, shape in shapes if shape is not None}


def _shape(value_type: onnx.TypeProto) -> tuple[int, ...] | None:
    sizes = value_type.tensor_type.shape.dim
    is_known = value_type.tensor_type.HasField("shape") and all(size.HasField("dim_value") for size in sizes)
    return tuple(size.dim_value for size in sizes) if is_known else None


def _constant_outputs(
    node: onnx.NodeProto, types: dict[str, onnx.TypeProto], values: dict[str, TensorProto], opset: int
) -> dict[str, TensorProto]:
    """Return the node's outputs, if they follow from sizes and constants alone."""
    if node.op_type == "Shape":
        limits = {attribute.name: attribute.i for attribute in node.attribute}
        sizes = (_shape(types[node.input[0]]) or ())[limits.get("start") : limits.get("end")]
        return {node.output[0]: helper.make_tensor(node.output[0], TensorProto.INT64, [len(sizes)], sizes)}
    if not values.keys() >= set(filter(None, node.input)):
        return {}
    from onnx.reference import ReferenceEvaluator

    given = {name: numpy_helper.to_array(values[name]) for name in node.input if name}
    results = ReferenceEvaluator(node, opsets={"": opset}).run(None, given)
    return {
        name: numpy_helper.from_array(np.asarray(result), name)
        for name, result in zip(node.output, results, strict=True)
    }
