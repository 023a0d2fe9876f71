"""Where two ONNX graphs of one model first part ways."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from usct_edge.export.criteria.base import Frame
from usct_edge.runtime.backends.graphs import element_types, rounded
from usct_edge.runtime.backends.session import open_session

# The relative error that rounding alone may bring a tensor to, and how much one operator may raise it from its inputs'.
ROUNDING, JUMP = {"fp32": 1e-4, "fp16": 1e-2, "int8": 0.15}, 3.0
AT_ONCE = 150  # tensors, to bound the memory


class Divergence(NamedTuple):
    layer: str
    operator: str
    relative_error: float

    def __str__(self) -> str:
        size = (
            f"is off by {self.relative_error:.2%}"
            if np.isfinite(self.relative_error)
            else "overflows, or has another shape"
        )
        return f"{self.layer} ({self.operator}), whose output {size}"


def layer_name(node: onnx.NodeProto) -> str:
    """That of its weights in PyTorch, where the exporter kept it, and else that of its output."""
    weights = [name for name in node.input if name.startswith("network.")]
    return re.sub(r"^network\.|\.(weight|bias)$", "", weights[0]) if weights else node.output[0]


def first_divergence(reference: Path, candidate: Path, frame: Frame, precision: str) -> Divergence | None:
    """Tensors are matched by name, which exporting and calibrating both keep."""
    models = [rounded(onnx.load(path)) for path in (reference, candidate)]
    types = [element_types(model) for model in models]
    floats = {name for name, kind in types[0].items() if kind == types[1].get(name) == onnx.TensorProto.FLOAT}
    nodes = [(node, name) for node in onnx.load(reference).graph.node for name in node.output if name in floats]
    errors: dict[str, float] = {}
    for start in range(0, len(nodes), AT_ONCE):
        part = nodes[start : start + AT_ONCE]
        values = [_tensors(model, [name for _, name in part], frame) for model in models]
        for (node, name), one, other in zip(part, *values, strict=True):
            errors[name] = error = _relative_error(one, other)
            if error > max(ROUNDING[precision], *(JUMP * errors.get(source, 0) for source in node.input)):
                return Divergence(layer_name(node), node.op_type, error)
    return None


def _tensors(model: onnx.ModelProto, names: list[str], frame: Frame) -> list[Frame]:
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = open_session(model.SerializeToString())
    (given,) = session.get_inputs()
    shape = given.shape if all(isinstance(size, int) for size in given.shape) else frame.shape
    return session.run(names, {given.name: np.ascontiguousarray(frame, np.float32).reshape(shape)})


def _relative_error(one: Frame, other: Frame) -> float:
    if one.shape != other.shape or not np.isfinite(other[finite := np.isfinite(one)]).all():
        return np.inf
    one, other = one[finite].astype(float), other[finite]
    return float(np.linalg.norm(one - other) / (np.linalg.norm(one) or 1))
