"""Checkpoint to ONNX: one file with preprocessing, element readings and manifest inside."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import msgspec
import onnx
import onnxscript.optimizer
import torch
from onnxscript import ir

from usct_edge.export.equivalence import require_equivalence
from usct_edge.runtime import manifest, selftest
from usct_edge.runtime.backends.onnx import OnnxBackend
from usct_edge.runtime.files import whole
from usct_edge.training.reference import TorchBackend

OPSET, IR_VERSION = 18, 8  # within what TensorRT 10.3 parses
LARGEST_FOLDED = 1 << 24  # elements


def export_onnx(checkpoint_path: Path, output: Path) -> float:
    """Write `output` only if ONNX Runtime agrees with PyTorch on it. Returns the largest difference in m/s."""
    reference = TorchBackend(checkpoint_path)
    geometry = reference.manifest.geometry
    frame = selftest.synthetic_frame(geometry)
    with _one_thread():
        answer = reference.run(frame)
    model = trace(reference.module, torch.from_numpy(frame).flatten(0, 1), list(answer))
    provenance = reference.manifest.provenance | {
        "checkpoint_sha256": reference.digest,
        "exported_with": {package: version(package) for package in ("usct-edge", "torch", "onnxscript")},
    }
    description = msgspec.structs.replace(reference.manifest, provenance=provenance, self_test=selftest.record(answer))
    onnx.helper.set_model_props(model, {manifest.METADATA_KEY: msgspec.json.encode(description).decode()})
    onnx.checker.check_model(model, full_check=True)
    with whole(output) as partial:
        partial.write_bytes(model.SerializeToString(deterministic=True))
        return require_equivalence(reference.run, OnnxBackend(partial, "cpu").run, geometry)


def trace(module: torch.nn.Module, example: torch.Tensor, outputs: list[str]) -> onnx.ModelProto:
    """A static graph with everything constant folded, and nothing in it that tells where it was made."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own internals
        program = torch.onnx.export(
            module,
            (example,),
            input_names=[manifest.INPUT_NAME],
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
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    graph.ClearField("value_info")
    model.ir_version = IR_VERSION
    return model


def _narrow_indices(graph: ir.Graph) -> None:
    """The exporter widens indices to 64 bits, which doubles the largest table in the file."""
    for value in graph.initializers.values():
        if value.const_value is not None and all(use.node.op_type == "Gather" and use.idx == 1 for use in value.uses()):
            value.const_value = ir.tensor(value.const_value.numpy().astype("int32"), name=value.name)
            value.dtype = ir.DataType.INT32


@contextmanager
def _one_thread() -> Iterator[None]:
    """Sums then round alike however many cores there are, so the stored answer, and the file, repeat."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
