"""Finding the first layer at which two ONNX graphs of one model diverge."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from usct_edge.export.criteria.base import Frame
from usct_edge.runtime.backends.graphs import element_types, rounded
from usct_edge.runtime.backends.session import open_session

ROUNDING = {"fp32": 1e-4, "fp16": 1e-2, "int8": 0.15}  # the relative error that rounding alone may cause in a tensor
MAX_ERROR_GROWTH = 3.0  # One operator may multiply the relative error of its inputs by this much.
TENSORS_PER_RUN = 150  # limits the memory use


class Divergence(NamedTuple):
    """A layer whose output differs between two graphs, with the relative L2 error of that output."""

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
    """Return the layer's PyTorch name if the exporter kept it in the weights' names, or else its output's name."""
    weights = [name for name in node.input if name.startswith("network.")]
    return re.sub(r"^network\.|\.(weight|bias)$", "", weights[0]) if weights else node.output[0]


def first_divergence(reference: Path, candidate: Path, frame: Frame, precision: str) -> Divergence | None:
    """Return the first layer whose error on this frame is more than rounding explains, or None.

    Tensors are matched by name, because export and calibration both keep the names.
    """
    models = [rounded(onnx.load(path)) for path in (reference, candidate)]
    types = [element_types(model) for model in models]
    floats = {name for name, kind in types[0].items() if kind == types[1].get(name) == onnx.TensorProto.FLOAT}
    nodes = [(node, name) for node in onnx.load(reference).graph.node for name in node.output if name in floats]
    errors: dict[str, float] = {}
    for start in range(0, len(nodes), TENSORS_PER_RUN):
        batch = nodes[start : start + TENSORS_PER_RUN]
        values = [_tensors(model, [name for _, name in batch], frame) for model in models]
        for (node, name), expected, got in zip(batch, *values, strict=True):
            errors[name] = error = _relative_error(expected, got)
            if error > max(ROUNDING[precision], *(MAX_ERROR_GROWTH * errors.get(source, 0) for source in node.input)):
                return Divergence(layer_name(node), node.op_type, error)
    return None


def _tensors(model: onnx.ModelProto, names: list[str], frame: Frame) -> list[Frame]:
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = open_session(model.SerializeToString())
    (given,) = session.get_inputs()
    shape = given.shape if all(isinstance(size, int) for size in given.shape) else frame.shape
    return session.run(names, {given.name: np.ascontiguousarray(frame, np.float32).reshape(shape)})


def _relative_error(expected: Frame, got: Frame) -> float:
    if expected.shape != got.shape or not np.isfinite(got[finite := np.isfinite(expected)]).all():
        return np.inf
    expected, got = expected[finite].astype(float), got[finite]
    return float(np.linalg.norm(expected - got) / (np.linalg.norm(expected) or 1))
