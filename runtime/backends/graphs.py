"""Changes to an ONNX graph that a back end needs."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

parsed = onnx.load_from_string


def put_weights(model: onnx.ModelProto, weights: Mapping[str, NDArray[np.float32]]) -> None:
    """Replace the named initializers of `model` in place."""
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    for name, values in weights.items():
        initializers[name].CopyFrom(numpy_helper.from_array(values, name))


def make_inputs(model: onnx.ModelProto, weights: Iterable[str]) -> None:
    """Turn the named initializers of `model` into graph inputs, in place."""
    for name in weights:
        (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
        model.graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
        model.graph.initializer.remove(tensor)


def element_types(model: onnx.ModelProto) -> dict[str, int]:
    """Return the inferred ONNX element type of each tensor, by name."""
    # The weights are declared as inputs, because shape inference would otherwise copy them twice.
    graph = model.graph
    weights = [helper.make_tensor_value_info(t.name, t.data_type, None) for t in model.graph.initializer]
    outline = helper.make_graph(graph.node, graph.name, [*graph.input, *weights], graph.output)
    graph = onnx.shape_inference.infer_shapes(helper.make_model(outline, opset_imports=model.opset_import)).graph
    return {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}


def rounded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Rewrite `model` in place so that a CPU reproduces a GPU's FP16 rounding and overflow, and return it.

    ONNX Runtime's CPU provider computes an FP16 graph in FP32, and drops the casts between its operators, so a value of
    100,000 does not overflow. The graph is therefore rewritten in FP32, with each FP16 tensor cast down and up again,
    which the provider does execute. Sums inside one operator are not rounded. Every tensor keeps its name.
    """
    types = element_types(model)
    graph = model.graph
    nodes = []
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for node in graph.node:
        nodes.append(node)
        for number, name in enumerate(node.output):
            if types.get(name) == TensorProto.FLOAT16:
                if node.op_type == "Cast":
                    node.CopyFrom(helper.make_node("Cast", node.input, node.output, to=TensorProto.FLOAT))
                node.output[number] = f"{name}/exact"
                nodes.append(helper.make_node("Cast", [f"{name}/exact"], [f"{name}/rounded"], to=TensorProto.FLOAT16))
                nodes.append(helper.make_node("Cast", [f"{name}/rounded"], [name], to=TensorProto.FLOAT))
    graph.ClearField("node")
    graph.ClearField("value_info")
    graph.node.extend(nodes)
    return model
