"""The graph restrictions of TensorRT 10.3, the oldest supported release. Newer builders do not report many of them.

Each rule cites its source. NvInfer.h and NvInferRuntimeBase.h are from NVIDIA/TensorRT v10.3.0. Other files are from
onnx/onnx-tensorrt at release/10.1-GA, the nearest parser whose source could be read.
"""

from collections.abc import Callable
from typing import NamedTuple

from onnx import NodeProto, TensorProto

from usct_edge.export.tensorrt import repairs
from usct_edge.export.tensorrt.graph_view import GraphView, attribute, input_name

NEWEST_OPSET = 20
MAX_AXES = 8
MAX_VOLUME = 2**31 - 1
MAX_TOP_K = 3839
REDUCTIONS = {"ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"}
UNARY = {
    *("Abs", "Cast", "Ceil", "Clip", "Cos", "DequantizeLinear", "Elu", "Erf", "Exp", "Floor", "Gelu", "Identity"),
    *("LeakyRelu", "Log", "Neg", "Not", "QuantizeLinear", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin"),
    *("Softplus", "Sqrt", "Tanh"),
}
BINARY = {"Add", "Div", "Max", "Min", "Mul", "Pow", "PRelu", "Sub"}
# The parser accepts more operators. These are the ones whose restrictions have been read and are covered below.
OPERATORS = {
    *(*REDUCTIONS, *UNARY, *BINARY),
    *("And", "Or", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Where", "Mod"),
    *("AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "Gemm", "GlobalAveragePool", "GridSample"),
    *("LayerNormalization", "MatMul", "MaxPool", "Resize", "Softmax", "CumSum", "TopK"),
    *("Concat", "Constant", "ConstantOfShape", "DepthToSpace", "Expand", "Flatten", "Gather", "Pad", "Range"),
    *("Reshape", "Shape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
AXES_INPUT = {"CumSum": 1, "Pad": 3, "Slice": 3, "Squeeze": 1, "Unsqueeze": 1} | dict.fromkeys(REDUCTIONS, 1)
RESIZE_COORDINATES = b"half_pixel", b"pytorch_half_pixel", b"tf_half_pixel_for_nn", b"asymmetric", b"align_corners"
FLOATS = TensorProto.FLOAT, TensorProto.FLOAT16


class Rule(NamedTuple):
    """One restriction on nodes: what it demands, where it is documented, its test, and its repair if it has one."""

    name: str
    demand: str
    source: str
    is_broken: Callable[[GraphView, NodeProto], bool]
    repair: Callable[[GraphView, NodeProto], list[NodeProto]] | None = None  # returns equivalent nodes


def _unknown_operator(graph: GraphView, node: NodeProto) -> bool:
    too_new = any(entry.version > NEWEST_OPSET for entry in graph.model.opset_import if not entry.domain)
    return too_new or bool(node.domain) or node.op_type not in OPERATORS


def _negative_index(graph: GraphView, node: NodeProto) -> bool:
    # TensorRT may treat a fixed axis as dynamic, so the rule covers every axis of a graph with dynamic shapes.
    indices = graph.constant(node, 1) if node.op_type == "Gather" and graph.has_free_axes else None
    return indices is not None and bool((indices < 0).any())


def _missing_kernel_shape(graph: GraphView, node: NodeProto) -> bool:
    return node.op_type == "Conv" and graph.is_computed(node, 1) and attribute(node, "kernel_shape") is None


def _computed_axes(graph: GraphView, node: NodeProto) -> bool:
    return node.op_type in AXES_INPUT and graph.is_computed(node, AXES_INPUT[node.op_type])


def _mixed_power(graph: GraphView, node: NodeProto) -> bool:
    types = {graph.known[name].element_type for name in node.input if name in graph.known}
    return node.op_type == "Pow" and (len(types) > 1 or not types <= set(FLOATS))


def _unsupported_top_k(graph: GraphView, node: NodeProto) -> bool:
    if node.op_type != "TopK":
        return False
    count = graph.constant(node, 1)
    return count is None or count.max() > MAX_TOP_K or not attribute(node, "sorted", 1)


def _asymmetric_quantisation(graph: GraphView, node: NodeProto) -> bool:
    if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        return False
    zero = graph.constant(node, 2)
    return zero is None or zero.dtype != "int8" or bool(zero.any())


def _too_large(graph: GraphView, node: NodeProto) -> bool:
    tensors = [graph.known[name] for name in (*node.input, *node.output) if name in graph.known]
    return any(tensor.volume > MAX_VOLUME or len(tensor.shape) > MAX_AXES for tensor in tensors)


def _unsupported_setting(graph: GraphView, node: NodeProto) -> bool:
    if node.op_type == "Resize":
        coordinates = attribute(node, "coordinate_transformation_mode", b"half_pixel")
        return (
            attribute(node, "mode") == b"cubic" or attribute(node, "antialias") or coordinates not in RESIZE_COORDINATES
        )
    if node.op_type in ("AveragePool", "MaxPool"):
        return len(node.output) > 1 or any(step != 1 for step in attribute(node, "dilations", ()))
    if node.op_type == "GridSample":
        return node.input[0] in graph.known and len(graph.known[node.input[0]].shape) != 4
    return node.op_type == "LayerNormalization" and len(node.output) > 1


def _split_convolution(graph: GraphView, node: NodeProto) -> bool:
    """Return whether the node splits a convolution's channels, with only fusible operators between the two."""
    if node.op_type != "Split" or attribute(node, "axis", 0) != 1:
        return False
    producer = graph.producers.get(node.input[0])
    while producer is not None and producer.op_type in (*UNARY, *BINARY, "Pad"):
        computed = [input_name(producer, n) for n in (0, 1) if graph.is_computed(producer, n)]
        producer = graph.producers.get(computed[0]) if len(computed) == 1 else None
    return producer is not None and producer.op_type == "Conv"


RULES = (
    Rule(
        "operator",
        f"operators must be of opset {NEWEST_OPSET} or earlier, and among those known to parse",
        "docs/operators.md",
        _unknown_operator,
    ),
    Rule(
        "negative-index",
        "a negative index is undefined on an axis whose length varies",
        "NvInfer.h, IGatherLayer",
        _negative_index,
        repairs.count_from_the_start,
    ),
    Rule(
        "kernel-shape",
        "a convolution whose weights are not constants must state its kernel_shape",
        "importerUtils.cpp, convMultiInput",
        _missing_kernel_shape,
        repairs.state_kernel_shape,
    ),
    Rule("constant-axes", "axes must be constants", "docs/operators.md", _computed_axes),
    Rule(
        "power-types",
        "a base and its exponent must be of one floating-point type",
        "NvInfer.h, ElementWiseOperation; importerUtils.cpp, elementwiseCheck",
        _mixed_power,
        repairs.match_exponent_type,
    ),
    Rule(
        "top-k",
        f"TopK must be sorted, with a constant K of at most {MAX_TOP_K}",
        "docs/operators.md; NvInfer.h, ITopKLayer",
        _unsupported_top_k,
    ),
    Rule(
        "zero-point", "quantisation must be INT8, with a zero point of 0", "docs/operators.md", _asymmetric_quantisation
    ),
    Rule(
        "size",
        f"at the largest frame, a tensor must have under 2^31 values, and at most {MAX_AXES} axes",
        "NvInfer.h, ITensor; NvInferRuntimeBase.h, Dims64",
        _too_large,
    ),
    Rule(
        "setting",
        "resizing must be linear or nearest, pooling undilated and sampling two-dimensional, with one output each",
        "docs/operators.md",
        _unsupported_setting,
    ),
    Rule(
        "split-convolution",
        "a convolution, its activation and a split of its channels can fuse into a layer that fails to build",
        "NVIDIA/TensorRT issue 4736",
        _split_convolution,
        repairs.select_by_convolution,
    ),
)
