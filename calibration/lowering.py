"""A single-precision graph rewritten with a precision for each layer, in the form that TensorRT accepts.

INT8 is explicit and symmetric: each operand gets a quantise-dequantise pair of its own, weights by output channel,
and biases and outputs are left alone. Every tensor keeps its name.
"""

import copy
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from usct_edge.calibration.ranges import LEVELS, SMALLEST_HALF, Ranges, hazard
from usct_edge.runtime.backends.graphs import element_types

LAYERS = "Conv", "ConvTranspose", "MatMul", "Gemm"
# These stay in half precision when their inputs are. Sums, norms, divisions and logarithms never do.
FOLLOWERS = {
    *("Relu", "LeakyRelu", "Sigmoid", "Tanh", "Add", "Sub", "Mul", "MaxPool", "AveragePool", "Resize"),
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Split", "Concat", "Pad", "Gather", "Expand", "Tile"),
}
HALF_SCALES_OPSET, ITS_IR_VERSION = 19, 9


class Graph:
    """What is known of the source graph, whatever is made of it. A layer goes by its output's name."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.types = model, element_types(model)
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self.layers = {node.output[0]: node for node in model.graph.node if node.op_type in LAYERS}
        operands = {name for node in self.layers.values() for name in node.input[:2]}
        self.ranges = Ranges(model, sorted(operands - self.constants.keys()))

    def floats(self, node: onnx.NodeProto) -> list[str]:
        """The inputs that must share the node's own type."""
        return [
            name
            for name in node.input[: 1 if node.op_type == "Resize" else None]
            if self.types.get(name) == TensorProto.FLOAT
        ]

    def hazard(self, node: onnx.NodeProto) -> str | None:
        for name in (*self.floats(node), *node.output):
            if name in self.constants:
                peak = float(abs(self.constants[name]).max(initial=0))
                found = hazard(peak, SMALLEST_HALF if node.input[2:] == [name] else peak)  # A tiny bias is harmless.
            else:
                found = self.ranges.hazard(name)
            if found:
                return found
        return None

    def work(self, layer: str) -> float:
        """Its multiplications, on the largest frame."""
        node = self.layers[layer]
        first, second, result = (
            self.constants[n].size if n in self.constants else self.ranges.size[n] for n in (*node.input[:2], layer)
        )
        if node.op_type in ("Conv", "ConvTranspose") and node.input[1] in self.constants:
            return (result if node.op_type == "Conv" else first) * second / len(self.constants[node.input[1]])
        return (first * second * result) ** 0.5  # exact for two matrices, and a guess for stacks of them


def lowered(graph: Graph, int8_layers: set[str], fp16_layers: set[str]) -> onnx.ModelProto:
    """The `int8_layers` compute in INT8. The `fp16_layers` compute in FP16, or have it around their INT8."""
    return _Rewrite(graph).done(int8_layers, fp16_layers)


class _Rewrite:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, list[onnx.NodeProto]()
        self.constants = dict(graph.constants)
        self.half: set[str] = set()  # the tensors that are now in half precision
        self.casts: set[str] = set()

    def done(self, int8_layers: set[str], fp16_layers: set[str]) -> onnx.ModelProto:
        source = self.graph.model
        outputs = {output.name for output in source.graph.output}
        for node in map(copy.deepcopy, source.graph.node):
            name, floats = node.output[0], self.graph.floats(node)
            varying = [each for each in floats if each not in self.graph.constants]
            half = name in fp16_layers or (
                node.op_type in FOLLOWERS
                and bool(varying)
                and self.half.issuperset(varying)
                and not self.graph.hazard(node)
            )
            for number, operand in enumerate(node.input):
                if operand in floats or operand in self.half:
                    node.input[number] = self._as(operand, half)
                if number < 2 and name in int8_layers:
                    node.input[number] = self._quantised(node, number, operand, half)
            self.nodes.append(node)
            for number, result in enumerate(node.output if half else ()):
                if result in outputs:
                    node.output[number] = f"{result}/fp16"
                    self._add("Cast", [node.output[number]], result, to=TensorProto.FLOAT)
                else:
                    self.half.add(result)

        used = {name for node in self.nodes for name in node.input}
        constants = [numpy_helper.from_array(values, name) for name, values in self.constants.items() if name in used]
        graph = helper.make_graph(self.nodes, source.graph.name, source.graph.input, source.graph.output, constants)
        model = helper.make_model(graph, opset_imports=source.opset_import, ir_version=source.ir_version)
        if int8_layers & fp16_layers:
            model.ir_version = ITS_IR_VERSION
            next(opset for opset in model.opset_import if not opset.domain).version = HALF_SCALES_OPSET
        return model

    def _as(self, name: str, half: bool) -> str:
        if (name in self.half) == half:
            return name
        cast = f"{name}/{'fp16' if half else 'fp32'}/cast"
        if name in self.graph.constants:
            self.constants[cast] = self.graph.constants[name].astype(np.float16)
        elif cast not in self.casts:
            self.casts.add(self._add("Cast", [name], cast, to=TensorProto.FLOAT16 if half else TensorProto.FLOAT))
        return cast

    def _quantised(self, node: onnx.NodeProto, number: int, operand: str, half: bool) -> str:
        prefix, along = f"{node.output[0]}/{number}", {}
        step: NDArray[Any]
        if operand not in self.graph.constants:
            step = np.array(self.graph.ranges.step(operand))
        else:
            weights = abs(self.graph.constants[operand])
            if (axis := _output_axis(node, weights.ndim) if number == 1 else None) is not None:
                along = {"axis": axis}
            step = np.asarray(weights.max(tuple(n for n in range(weights.ndim) if n != axis)) / LEVELS)
        # A step that half precision rounds to zero would divide by it.
        step = np.asarray(step.clip(2.0**-23 if half else 1e-30), np.float16 if half else np.float32)
        self.constants[f"{prefix}/step"], self.constants[f"{prefix}/zero"] = step, np.zeros(step.shape, np.int8)
        scale = [f"{prefix}/step", f"{prefix}/zero"]
        integers = self._add("QuantizeLinear", [node.input[number], *scale], f"{prefix}/int8", **along)
        return self._add("DequantizeLinear", [integers, *scale], f"{prefix}/real", **along)

    def _add(self, operator: str, inputs: list[str], output: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))
        return output


def _output_axis(node: onnx.NodeProto, rank: int) -> int | None:
    """Of the second operand. None where one step must serve all of it."""
    if node.op_type == "MatMul":
        return 1 if rank == 2 else None
    transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
    return 0 if node.op_type == "Conv" or transposed else 1
