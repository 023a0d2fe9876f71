"""A graph in two ONNX Runtime sessions, so that loading new weights hardly delays the frames being served.

On a CPU, a convolution is fast only with constant weights, and a new session of a whole graph takes as long as a frame.
So the part before the manifest's `stage_cut` gets a session of its own, which is made anew in about 2 ms. The part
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
    """It makes the function that runs one graph with any set of adaptable weights."""

    def __init__(self, graph: bytes, manifest: Manifest, cuda: bool) -> None:
        self.first = graphs.parsed(graph)
        self.rest = None
        self.cuda = cuda
        if cuda or manifest.stage_cut is None:  # On a GPU, the image would have to come back between two sessions.
            return
        self.between = manifest.stage_cut
        whole = self.first.graph
        frame = whole.input[0].name
        whole.value_info.append(onnx.helper.make_tensor_value_info(self.between, onnx.TensorProto.FLOAT, [None] * 4))
        parts = onnx.utils.Extractor(self.first)
        rest = parts.extract_model([frame, self.between], [output.name for output in whole.output])
        self.first = parts.extract_model([frame], [self.between])
        self.later = [tensor.name for tensor in rest.graph.initializer if tensor.name in manifest.adaptable]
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
