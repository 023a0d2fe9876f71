"""How large each tensor of a graph gets, and how small, over frames that pass through one at a time."""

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

LARGEST_HALF = 65504 / 8  # with room for frames that calibration did not see
SMALLEST_HALF = 2.0**-14  # Under this, half precision starts to lose digits.
LEVELS = 127
# Histograms are of a float's leading bits: its exponent, and eight steps within it.
BIN_SHIFT, BINS, MOST_COUNTED = 20, 1 << 11, 1 << 18


class Ranges:
    """`counted` tensors also get a histogram, for INT8, and their sizes are kept."""

    def __init__(self, model: onnx.ModelProto, counted: Iterable[str]) -> None:
        types, graph = element_types(model), (model := copy.deepcopy(model)).graph
        self.input = graph.input[0].name
        self.names = [
            self.input,
            *(name for node in graph.node for name in node.output if types.get(name) == onnx.TensorProto.FLOAT),
        ]
        self.counts = {name: np.zeros(BINS) for name in counted}
        self.peak, self.least_mean, self.size = (
            dict.fromkeys(self.names, 0.0),
            dict.fromkeys(self.names, math.inf),
            dict.fromkeys(self.names, 0),
        )
        # Reduced inside the graph, so that a frame's tensors never all exist at once.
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
        values = iter(self.session.run(self.outputs, {self.input: np.ascontiguousarray(frame, np.float32)}))
        for name in self.names:
            peak, mean, size = (next(values).item() for _ in range(3))
            self.peak[name], self.size[name] = max(self.peak[name], peak), max(self.size[name], size)
            if peak > 0:
                self.least_mean[name] = min(self.least_mean[name], mean)
        for counts, magnitudes in zip(self.counts.values(), values, strict=True):
            sample = magnitudes.ravel()[:: 1 + 2 * (magnitudes.size // (2 * MOST_COUNTED))]
            counts += np.bincount(sample.view(np.uint32) >> BIN_SHIFT & BINS - 1, minlength=BINS) / sample.size

    def hazard(self, name: str) -> str | None:
        """Why half precision cannot hold this tensor."""
        return hazard(self.peak[name], self.least_mean[name])

    def step(self, name: str) -> float:
        """INT8's step. Clipping costs more than its squared error says, as it is the bright things that are clipped."""
        used = np.flatnonzero(self.counts[name][: BINS - 8])
        values: NDArray[np.float64] = ((used + 1) << BIN_SHIFT).astype(np.uint32).view(np.float32).astype(float)
        tops = np.geomspace(1 / 16, 1, 33) * max(self.peak[name], 1e-30)
        errors = 16 * (values - tops[:, None]).clip(0) ** 2 + np.minimum(values**2, (tops[:, None] / LEVELS) ** 2 / 12)
        return float(tops[(errors @ self.counts[name][used]).argmin()] / LEVELS)


def hazard(peak: float, mean: float) -> str | None:
    return "overflow" if not peak < LARGEST_HALF else "underflow" if peak > 0 and mean < SMALLEST_HALF else None
