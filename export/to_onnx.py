"""Export of a checkpoint to one ONNX file that includes the preprocessing, the readings and the manifest."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import onnx
import torch

from usct_edge.export.criteria.base import Frame
from usct_edge.export.criteria.registry import criteria_of
from usct_edge.export.equivalence import Difference
from usct_edge.export.saving import write_if_equivalent
from usct_edge.runtime.backends.graphs import put_weights
from usct_edge.runtime.bundled import NAMES, model_path
from usct_edge.runtime.core import manifest
from usct_edge.runtime.engines import selftest
from usct_edge.runtime.models.registry import model_type
from usct_edge.training.registry import open_checkpoint
from usct_edge.training.shared.torch_backend import TorchBackend

if TYPE_CHECKING:
    from onnxscript import ir

OPSET, IR_VERSION = 18, 8  # within what TensorRT 10.3 parses
LARGEST_FOLDED = 1 << 24  # the size limit for constant folding, in elements


def export_onnx(checkpoint_path: Path, output: Path, retrace: bool = False) -> Difference:
    """Export a checkpoint, and return the largest difference between ONNX Runtime's and PyTorch's images.

    `output` is written only if the two agree and the graph meets TensorRT 10.3's rules. `retrace` traces an adaptable
    model even if the bundled graph could be reused.
    """
    reference = open_checkpoint(checkpoint_path)
    frame = model_type(reference.manifest.kind).engine_type.test_frame(reference.manifest)
    with _one_thread():
        answer = reference.run(frame)
    model = _graph(reference, frame, list(answer), retrace)
    provenance = reference.manifest.provenance | {
        "checkpoint_sha256": reference.digest,
        "exported_with": {package: version(package) for package in ("usct-edge", "torch", "onnxscript")},
    }
    description = msgspec.structs.replace(
        reference.manifest,
        provenance=provenance,
        self_test=selftest.record(answer),
        stage_cut=criteria_of(reference.manifest).stage_cut(model.graph),
    )
    return write_if_equivalent(model, description, reference.run, output)


def _graph(reference: TorchBackend, frame: Frame, outputs: list[str], retrace: bool) -> onnx.ModelProto:
    described = reference.manifest
    criteria = criteria_of(reference.manifest)
    trace_arguments = torch.from_numpy(criteria.as_input(frame)), described.input_name, outputs, criteria.free_axes
    if not described.adaptable:
        return trace(reference.module, *trace_arguments)
    # An adaptable graph keeps every weight under its own name, so its structure does not depend on the weights. Tracing
    # with dynamic shapes takes ten times as long as a fit, so the bundled graph is reused if its constants match.
    model = None if retrace else _bundled_graph(described)
    if model is None:
        randomised = copy.deepcopy(reference.module)
        # Distinct random weights keep the optimiser from merging or removing any of them.
        for number, weights in enumerate(randomised.parameters()):
            weights.data = torch.rand(weights.shape, generator=torch.Generator().manual_seed(number))
        model = trace(randomised, *trace_arguments)
    put_weights(model, {key: weights.detach().numpy() for key, weights in reference.module.named_parameters()})
    return model


def _bundled_graph(described: manifest.Manifest) -> onnx.ModelProto | None:
    """Return the bundled ONNX model of this kind if it has the same preset and tuning, or else None."""
    if described.kind not in NAMES:
        return None
    model = onnx.load(path := model_path(described.kind, ".onnx"))
    (text,) = (entry.value for entry in model.metadata_props if entry.key == manifest.METADATA_KEY)
    bundled = manifest.decode(text, type(described), path)
    return model if (bundled.preset, bundled.tuning) == (described.preset, described.tuning) else None


def trace(
    module: torch.nn.Module,
    example: torch.Tensor,
    name: str,
    outputs: list[str],
    free: dict[int, str] | None = None,
) -> onnx.ModelProto:
    """Trace a module to ONNX, fold its constants, and remove the metadata that holds this machine's paths.

    `name` is the input's name. `free` maps each dynamic axis of the input to a name.
    """
    import onnxscript.optimizer
    from onnxscript import ir

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own internals
        program = torch.onnx.export(
            module,
            (example,),
            input_names=[name],
            dynamic_shapes=(free,) if free else None,
            output_names=outputs,
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    onnxscript.optimizer.optimize(program.model, input_size_limit=LARGEST_FOLDED, output_size_limit=LARGEST_FOLDED)
    _narrow_indices(program.model.graph)
    model = ir.to_proto(program.model)
    graph = model.graph
    # These hold stack traces, with this machine's paths.
    for piece in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        piece.ClearField("metadata_props")
        piece.ClearField("doc_string")
    graph.ClearField("value_info")
    model.ir_version = IR_VERSION
    return model


def _narrow_indices(graph: "ir.Graph") -> None:
    """Store constant Gather indices as INT32. The exporter's INT64 doubles the size of the file's largest table."""
    from onnxscript import ir

    for value in graph.initializers.values():
        if value.const_value is not None and all(use.node.op_type == "Gather" and use.idx == 1 for use in value.uses()):
            value.const_value = ir.tensor(value.const_value.numpy().astype("int32"), name=value.name)
            value.dtype = ir.DataType.INT32


@contextmanager
def _one_thread() -> Iterator[None]:
    """Run PyTorch on one thread, so that the stored answer, and thus the file, does not depend on the core count."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
