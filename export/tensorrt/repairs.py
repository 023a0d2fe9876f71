"""Repairs for nodes that break a rule. Each returns nodes that TensorRT 10.3 accepts, with exactly the same result."""

import numpy as np
from onnx import NodeProto, helper

from usct_edge.export.tensorrt.graph_view import GraphView, attribute


def count_from_the_start(graph: GraphView, node: NodeProto) -> list[NodeProto]:
    """Add the axis's length to a Gather's negative indices."""
    indices = graph.constant(node, 1)
    prefix = node.output[0]
    assert indices is not None
    axis = attribute(node, "axis", 0) % len(graph.known[node.input[0]].shape)
    axis_name, negative, given = (
        graph.add_constant(f"{prefix}/{name}", np.asarray(values, np.int64))
        for name, values in (("axis", axis), ("negative", indices < 0), ("given", indices))
    )
    node.input[1] = f"{prefix}/indices"
    return [
        helper.make_node("Shape", [node.input[0]], [f"{prefix}/shape"]),
        helper.make_node("Gather", [f"{prefix}/shape", axis_name], [f"{prefix}/length"]),
        helper.make_node("Mul", [negative, f"{prefix}/length"], [f"{prefix}/shift"]),
        helper.make_node("Add", [given, f"{prefix}/shift"], [node.input[1]]),
        node,
    ]


def state_kernel_shape(graph: GraphView, node: NodeProto) -> list[NodeProto]:
    """Set a Conv's `kernel_shape` attribute from the shape of its weights."""
    node.attribute.append(helper.make_attribute("kernel_shape", graph.known[node.input[1]].shape[2:]))
    return [node]


def match_exponent_type(graph: GraphView, node: NodeProto) -> list[NodeProto]:
    """Cast a Pow's exponent to the type of its base."""
    exponent = f"{node.output[0]}/exponent"
    base_type = graph.known[node.input[0]].element_type
    values = graph.constant(node, 1)
    given = node.input[1]
    node.input[1] = exponent
    if values is None:
        return [helper.make_node("Cast", [given], [exponent], to=base_type), node]
    graph.add_constant(exponent, values.astype(helper.tensor_dtype_to_np_dtype(base_type)))
    return [node]


def select_by_convolution(graph: GraphView, node: NodeProto) -> list[NodeProto]:
    """Replace a Split with one 1 x 1 convolution per part. A Slice would parse to the same layer as the Split."""
    source = graph.known[node.input[0]]
    ones = [1] * (len(source.shape) - 2)
    identity = np.eye(source.shape[1], dtype=helper.tensor_dtype_to_np_dtype(source.element_type))
    ends = np.cumsum([graph.known[name].shape[1] for name in node.output])
    return [
        helper.make_node(
            "Conv",
            [node.input[0], graph.add_constant(f"{name}/selection", rows.reshape(*rows.shape, *ones))],
            [name],
            kernel_shape=ones,
        )
        for name, rows in zip(node.output, np.split(identity, ends[:-1]), strict=True)
    ]
