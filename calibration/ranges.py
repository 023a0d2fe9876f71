"""Measuring the range of every float tensor in a graph, one frame at a time."""

import copy
import math
from collections.abc import Iterable

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from usct_edge.export.criteria.base import Frame
from usct_edge.runtime.backends.graphs import element_types
from usct_edge.runtime.backends.session import open_session

FP16_SAFE_MAX = 65504 / 8  # leaves headroom for frames that calibration did not see
FP16_MIN_NORMAL = 2.0**-14  # Below this, FP16 values are subnormal and lose precision.
LEVELS = 127  # the positive levels of symmetric INT8
# A histogram's bin is the leading bits of an FP32 value: its exponent and 3 mantissa bits, so 8 bins per octave.
BIN_SHIFT = 20
BINS = 1 << 11
HISTOGRAM_SAMPLES = 1 << 18


class Ranges:
    """The peak magnitude, lowest mean magnitude and largest size of each float tensor, over the added frames.

    The tensors named in `counted` also get a histogram of their magnitudes, from which the INT8 step is chosen.
    """

    def __init__(self, model: onnx.ModelProto, counted: Iterable[str]) -> None:
        types = element_types(model)
        model = copy.deepcopy(model)
        graph = model.graph
        self.input = graph.input[0].name
        self.names = [
            self.input,
            *(name for node in graph.node for name in node.output if types.get(name) == onnx.TensorProto.FLOAT),
        ]
        self.counts = {name: np.zeros(BINS) for name in counted}
        self.peak = dict.fromkeys(self.names, 0.0)
        self.least_mean = dict.fromkeys(self.names, math.inf)
        self.size = dict.fromkeys(self.names, 0)
        # The statistics are computed inside the graph, so that a frame's tensors are never all in memory at once.
        nodes = list(graph.node)
        graph.ClearField("node")
        graph.ClearField("output")
        for node in (None, *nodes):
            graph.node.extend([node] if node else [])
            for name in filter(self.peak.__contains__, node.output if node else [self.input]):
                graph.node.append(helper.make_node("Abs", [name], [f"{name}/abs"]))
                for operator in ("ReduceMax", "ReduceMean"):
                    graph.node.append(helper.make_node(operator, [f"{name}/abs"], [f"{name}/{operator}"], keepdims=0))
                graph.node.append(helper.make_node("Size", [name], [f"{name}/Size"]))
        self.outputs = [f"{name}/{part}" for name in self.names for part in ("ReduceMax", "ReduceMean", "Size")]
        self.outputs += [f"{name}/abs" for name in self.counts]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.outputs)
        self.session = open_session(model.SerializeToString())

    def add(self, frame: Frame) -> None:
        """Run one frame, in the shape of the graph's input, and update the statistics."""
        values = iter(self.session.run(self.outputs, {self.input: np.ascontiguousarray(frame, np.float32)}))
        for name in self.names:
            peak, mean, size = (next(values).item() for _ in range(3))
            self.peak[name] = max(self.peak[name], peak)
            self.size[name] = max(self.size[name], size)
            if peak > 0:
                self.least_mean[name] = min(self.least_mean[name], mean)
        for counts, magnitudes in zip(self.counts.values(), values, strict=True):
            sample = magnitudes.ravel()[:: 1 + 2 * (magnitudes.size // (2 * HISTOGRAM_SAMPLES))]
            counts += np.bincount(sample.view(np.uint32) >> BIN_SHIFT & BINS - 1, minlength=BINS) / sample.size

    def hazard(self, name: str) -> str | None:
        """Return "overflow" or "underflow" if the tensor does not fit in FP16, or else None."""
        return hazard(self.peak[name], self.least_mean[name])

    def step(self, name: str) -> float:
        """Return the INT8 step (scale) that minimises the tensor's rounding and clipping error.

        Clipping gets 16 times the weight of its squared error, because it affects the brightest features.
        """
        used = np.flatnonzero(self.counts[name][: BINS - 8])
        values: NDArray[np.float64] = ((used + 1) << BIN_SHIFT).astype(np.uint32).view(np.float32).astype(float)
        thresholds = np.geomspace(1 / 16, 1, 33) * max(self.peak[name], 1e-30)
        errors = 16 * (values - thresholds[:, None]).clip(0) ** 2 + np.minimum(
            values**2, (thresholds[:, None] / LEVELS) ** 2 / 12
        )
        return float(thresholds[(errors @ self.counts[name][used]).argmin()] / LEVELS)


def hazard(peak: float, mean: float) -> str | None:
    """Return "overflow" or "underflow" if a tensor with this peak and mean magnitude does not fit in FP16, or None."""
    return "overflow" if not peak < FP16_SAFE_MAX else "underflow" if peak > 0 and mean < FP16_MIN_NORMAL else None
