"""Rewriting an FP32 graph with a precision for each layer, in the form that TensorRT accepts.

INT8 quantisation is explicit and symmetric. Each operand gets its own quantise-dequantise (Q/DQ) pair, weights are
quantised per output channel, and biases and outputs are not quantised. Every tensor keeps its name.
"""

import copy
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from usct_edge.calibration.ranges import FP16_MIN_NORMAL, LEVELS, Ranges, hazard
from usct_edge.runtime.backends.graphs import element_types

LAYERS = "Conv", "ConvTranspose", "MatMul", "Gemm"
# These operators run in FP16 when their inputs are FP16. Reductions, norms, divisions and logarithms never do.
FP16_PASS_THROUGH = {
    *("Relu", "LeakyRelu", "Sigmoid", "Tanh", "Add", "Sub", "Mul", "MaxPool", "AveragePool", "Resize"),
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Split", "Concat", "Pad", "Gather", "Expand", "Tile"),
}
FP16_SCALES_OPSET = 19  # needed for Q/DQ nodes with FP16 scales
FP16_SCALES_IR_VERSION = 9


class Graph:
    """The FP32 source graph, with its constants, layers and measured ranges. A layer's key is its output's name."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.types = element_types(model)
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self.layers = {node.output[0]: node for node in model.graph.node if node.op_type in LAYERS}
        operands = {name for node in self.layers.values() for name in node.input[:2]}
        self.ranges = Ranges(model, sorted(operands - self.constants.keys()))

    def floats(self, node: onnx.NodeProto) -> list[str]:
        """Return the names of the node's float inputs that must have the same precision as the node."""
        return [
            name
            for name in node.input[: 1 if node.op_type == "Resize" else None]
            if self.types.get(name) == TensorProto.FLOAT
        ]

    def hazard(self, node: onnx.NodeProto) -> str | None:
        """Return "overflow" or "underflow" if one of the node's tensors does not fit in FP16, or else None."""
        for name in (*self.floats(node), *node.output):
            if name in self.constants:
                peak = float(abs(self.constants[name]).max(initial=0))
                found = hazard(peak, FP16_MIN_NORMAL if node.input[2:] == [name] else peak)  # A tiny bias is harmless.
            else:
                found = self.ranges.hazard(name)
            if found:
                return found
        return None

    def work(self, layer: str) -> float:
        """Return the number of multiplications that the layer does on the largest measured frame."""
        node = self.layers[layer]
        first, second, result = (
            self.constants[n].size if n in self.constants else self.ranges.size[n] for n in (*node.input[:2], layer)
        )
        if node.op_type in ("Conv", "ConvTranspose") and node.input[1] in self.constants:
            return (result if node.op_type == "Conv" else first) * second / len(self.constants[node.input[1]])
        return (first * second * result) ** 0.5  # exact for two matrices, and an estimate for batches of them


def lowered(graph: Graph, int8_layers: set[str], fp16_layers: set[str]) -> onnx.ModelProto:
    """Return a copy of the model in which `int8_layers` compute in INT8 and `fp16_layers` in FP16.

    A layer that is in both sets computes in INT8, with FP16 inputs and outputs.
    """
    return _Rewrite(graph).rewritten(int8_layers, fp16_layers)


class _Rewrite:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = list[onnx.NodeProto]()
        self.constants = dict(graph.constants)
        self.fp16_tensors: set[str] = set()  # the names of the tensors that have been converted to FP16
        self.casts: set[str] = set()

    def rewritten(self, int8_layers: set[str], fp16_layers: set[str]) -> onnx.ModelProto:
        source = self.graph.model
        outputs = {output.name for output in source.graph.output}
        for node in map(copy.deepcopy, source.graph.node):
            name = node.output[0]
            floats = self.graph.floats(node)
            activations = [each for each in floats if each not in self.graph.constants]
            is_fp16 = name in fp16_layers or (
                node.op_type in FP16_PASS_THROUGH
                and bool(activations)
                and self.fp16_tensors.issuperset(activations)
                and not self.graph.hazard(node)
            )
            for number, operand in enumerate(node.input):
                if operand in floats or operand in self.fp16_tensors:
                    node.input[number] = self._in_precision(operand, is_fp16)
                if number < 2 and name in int8_layers:
                    node.input[number] = self._quantised(node, number, operand, is_fp16)
            self.nodes.append(node)
            for number, result in enumerate(node.output if is_fp16 else ()):
                if result in outputs:
                    node.output[number] = f"{result}/fp16"
                    self._add("Cast", [node.output[number]], result, to=TensorProto.FLOAT)
                else:
                    self.fp16_tensors.add(result)

        used = {name for node in self.nodes for name in node.input}
        constants = [numpy_helper.from_array(values, name) for name, values in self.constants.items() if name in used]
        graph = helper.make_graph(self.nodes, source.graph.name, source.graph.input, source.graph.output, constants)
        model = helper.make_model(graph, opset_imports=source.opset_import, ir_version=source.ir_version)
        if int8_layers & fp16_layers:
            model.ir_version = FP16_SCALES_IR_VERSION
            next(opset for opset in model.opset_import if not opset.domain).version = FP16_SCALES_OPSET
        return model

    def _in_precision(self, name: str, is_fp16: bool) -> str:
        """Return the name of the tensor in FP16 if `is_fp16`, or else in FP32. Add a cast if one is needed."""
        if (name in self.fp16_tensors) == is_fp16:
            return name
        cast = f"{name}/{'fp16' if is_fp16 else 'fp32'}/cast"
        if name in self.graph.constants:
            self.constants[cast] = self.graph.constants[name].astype(np.float16)
        elif cast not in self.casts:
            self.casts.add(self._add("Cast", [name], cast, to=TensorProto.FLOAT16 if is_fp16 else TensorProto.FLOAT))
        return cast

    def _quantised(self, node: onnx.NodeProto, number: int, operand: str, is_fp16: bool) -> str:
        """Add a Q/DQ pair for the node's input `number`, and return the name of the dequantised tensor."""
        prefix = f"{node.output[0]}/{number}"
        axis_attribute = {}
        step: NDArray[Any]
        if operand not in self.graph.constants:
            step = np.array(self.graph.ranges.step(operand))
        else:
            weights = abs(self.graph.constants[operand])
            if (axis := _output_axis(node, weights.ndim) if number == 1 else None) is not None:
                axis_attribute = {"axis": axis}
            step = np.asarray(weights.max(tuple(n for n in range(weights.ndim) if n != axis)) / LEVELS)
        # A step that rounds to zero in FP16 would cause a division by zero.
        step = np.asarray(step.clip(2.0**-23 if is_fp16 else 1e-30), np.float16 if is_fp16 else np.float32)
        self.constants[f"{prefix}/step"] = step
        self.constants[f"{prefix}/zero"] = np.zeros(step.shape, np.int8)
        scale = [f"{prefix}/step", f"{prefix}/zero"]
        integers = self._add("QuantizeLinear", [node.input[number], *scale], f"{prefix}/int8", **axis_attribute)
        return self._add("DequantizeLinear", [integers, *scale], f"{prefix}/real", **axis_attribute)

    def _add(self, operator: str, inputs: list[str], output: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))
        return output


def _output_axis(node: onnx.NodeProto, rank: int) -> int | None:
    """Return the output-channel axis of the node's second operand, or None if it needs a per-tensor scale."""
    if node.op_type == "MatMul":
        return 1 if rank == 2 else None
    transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
    return 0 if node.op_type == "Conv" or transposed else 1
