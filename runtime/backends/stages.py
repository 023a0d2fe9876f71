"""A denoiser in two ONNX Runtime sessions, so that new weights cost the frames being served next to nothing.

On a CPU, the band filter is only fast with constant weights, and a new session of the whole graph takes as long as a
frame. So the filter has a session of its own, which is made anew in 2 ms. The rest takes its few weights as inputs.
"""

from collections.abc import Callable, Mapping
from typing import Any

import onnx
from numpy.typing import NDArray

from usct_edge.runtime.backends import graphs
from usct_edge.runtime.backends.session import open_session

Arrays = Mapping[str, NDArray[Any]]
Run = Callable[[list[str], Arrays], list[NDArray[Any]]]


class Stages:
    def __init__(self, graph: bytes, adaptable: list[str], cuda: bool) -> None:
        self.first, self.rest, self.cuda = graphs.parsed(graph), None, cuda
        if cuda:  # where the image would have to leave the GPU between the two
            return
        whole = self.first.graph
        frame, outputs = whole.input[0].name, [output.name for output in whole.output]
        # The filter ends by putting its channels last, which is free only within one session.
        self.between = next(node.output[0] for node in whole.node if node.op_type == "Transpose")
        whole.value_info.append(onnx.helper.make_tensor_value_info(self.between, onnx.TensorProto.FLOAT, [None] * 4))
        parts = onnx.utils.Extractor(self.first)
        self.first, rest = (
            parts.extract_model([frame], [self.between]),
            parts.extract_model([frame, self.between], outputs),
        )
        self.later = [tensor.name for tensor in rest.graph.initializer if tensor.name in adaptable]
        graphs.make_inputs(rest, self.later)
        self.rest = open_session(rest.SerializeToString())

    def with_weights(self, weights: Arrays) -> Run:
        """Calls must take turns, but what they return is independent."""
        graphs.put_weights(
            self.first, {t.name: weights[t.name] for t in self.first.graph.initializer if t.name in weights}
        )
        first, rest = open_session(self.first.SerializeToString(), self.cuda), self.rest
        if rest is None:
            return first.run
        later = {name: weights[name] for name in self.later}
        return lambda outputs, given: rest.run(outputs, {**given, **later, self.between: first.run(None, given)[0]})
