"""Half precision on a CPU, with a GPU's rounding and overflow.

ONNX Runtime's CPU provider computes a half-precision graph in single precision, and drops the casts between its
operators: 100,000 passes through it unharmed. So the graph is rewritten in single precision, with each half-precision
tensor cast down and up again, which it does honour. Sums inside one operator stay in single precision.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def element_types(model: onnx.ModelProto) -> dict[str, int]:
    # Weights are passed as inputs, or inference would copy them twice.
    graph, weights = (
        model.graph,
        [helper.make_tensor_value_info(t.name, t.data_type, None) for t in model.graph.initializer],
    )
    outline = helper.make_graph(graph.node, graph.name, [*graph.input, *weights], graph.output)
    graph = onnx.shape_inference.infer_shapes(helper.make_model(outline, opset_imports=model.opset_import)).graph
    return {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}


def rounded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Changes `model`. Every tensor keeps its name."""
    types, graph, nodes = element_types(model), model.graph, []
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
