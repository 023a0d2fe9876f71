"""A graph in two ONNX Runtime sessions, so that loading new weights hardly delays the frames being served.

On a CPU, a convolution is fast only with constant weights, and a new session of a whole graph takes as long as a frame.
So the part before the manifest's `stage_cut` gets a session of its own, which is rebuilt in about 2 ms. The part
after it takes its few adaptable weights as inputs. A graph with no `stage_cut` is loaded whole for each update.
"""

from collections.abc import Callable, Mapping
from typing import Any

import onnx
from numpy.typing import NDArray

from usct_edge.runtime.backends import graphs
from usct_edge.runtime.backends.session import open_session
from usct_edge.runtime.core.manifest import Manifest

Arrays = Mapping[str, NDArray[Any]]
Run = Callable[[list[str], Arrays], list[NDArray[Any]]]


class Stages:
    """A factory of functions that run one graph, each with its own set of adaptable weights."""

    def __init__(self, graph: bytes, manifest: Manifest, cuda: bool) -> None:
        self.first = graphs.parsed(graph)
        self.rest = None
        self.cuda = cuda
        if cuda or manifest.stage_cut is None:  # On a GPU, a split would copy the image back to the host.
            return
        self.cut = manifest.stage_cut
        full_graph = self.first.graph
        input_name = full_graph.input[0].name
        full_graph.value_info.append(onnx.helper.make_tensor_value_info(self.cut, onnx.TensorProto.FLOAT, [None] * 4))
        extractor = onnx.utils.Extractor(self.first)
        rest = extractor.extract_model([input_name, self.cut], [output.name for output in full_graph.output])
        self.first = extractor.extract_model([input_name], [self.cut])
        self.rest_weight_names = [tensor.name for tensor in rest.graph.initializer if tensor.name in manifest.adaptable]
        graphs.make_inputs(rest, self.rest_weight_names)
        self.rest = open_session(rest.SerializeToString())

    def with_weights(self, weights: Arrays) -> Run:
        """Return a function like `InferenceSession.run` that uses these weights.

        This method is not thread-safe, but the functions that it returns are independent of each other.
        """
        graphs.put_weights(
            self.first, {t.name: weights[t.name] for t in self.first.graph.initializer if t.name in weights}
        )
        first = open_session(self.first.SerializeToString(), self.cuda)
        rest = self.rest
        if rest is None:
            return first.run
        rest_weights = {name: weights[name] for name in self.rest_weight_names}
        return lambda outputs, inputs: rest.run(
            outputs, {**inputs, **rest_weights, self.cut: first.run(None, inputs)[0]}
        )
