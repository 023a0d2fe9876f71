"""Writing an ONNX file, once it has passed the graph check and the equivalence check."""

from pathlib import Path

import msgspec
import onnx

from usct_edge.export.equivalence import Difference, Model, require_equivalence
from usct_edge.export.tensorrt.graph_check import PlanGraph
from usct_edge.runtime.core.files import atomic_path
from usct_edge.runtime.core.manifest import METADATA_KEY, Manifest
from usct_edge.runtime.models.loading import open_backend


def write_if_equivalent(model: onnx.ModelProto, manifest: Manifest, reference: Model, output: Path) -> Difference:
    """Write `model` with its manifest, and return the largest difference from the images of `reference`.

    Raises CheckError, and writes nothing, if they differ or if the graph breaks a rule of TensorRT 10.3.
    """
    onnx.helper.set_model_props(model, {METADATA_KEY: msgspec.json.encode(manifest).decode()})
    onnx.checker.check_model(model, full_check=True)
    PlanGraph(model, manifest).require_valid()
    with atomic_path(output) as unchecked:
        unchecked.write_bytes(model.SerializeToString(deterministic=True))
        return require_equivalence(reference, open_backend(unchecked, "cpu").run, manifest)
