"""Export of one ONNX file that holds a beamformer and a denoiser. It needs no PyTorch."""

import math
from pathlib import Path

import msgspec
import onnx
from onnx import TensorProto, helper

from usct_edge.export.a2a.graph import beamformed
from usct_edge.export.a2a.tensors import Nodes, Tensor
from usct_edge.export.equivalence import Difference
from usct_edge.export.saving import write_if_equivalent
from usct_edge.runtime.channels.beamforming import Beamforming
from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.engines import selftest
from usct_edge.runtime.models.a2a.engine import BEAMFORMED
from usct_edge.runtime.models.a2a.from_channels import BehindBeamformer, ChannelsEngine, ChannelsManifest
from usct_edge.runtime.models.a2a.manifest import A2AManifest
from usct_edge.runtime.models.loading import load

MAX_WEIGHTS = 1 << 25  # elements x pixels; ONNX Runtime needs about 8 GB for a graph of this size


def export_with_beamformer(source: Path, beamforming: Beamforming, output: Path) -> Difference:
    """Put a beamformer before the ONNX denoiser `source`, and return the largest difference from the CPU's beamformer.

    The denoiser passes its self-test against PyTorch first, and then gives the answer for the new file's self-test.
    """
    if (weights := beamforming.sequence.shape[2] * math.prod(beamforming.image_shape[1:])) > MAX_WEIGHTS:
        raise UsctError(
            f"Elements x pixels is {weights:,}, and a graph's limit is {MAX_WEIGHTS:,}. Pass a smaller --grid."
        )
    with load(source, "cpu") as denoiser:
        if type(denoiser.manifest) is not A2AManifest:
            raise UsctError(f"{source} is not a denoiser of IQ, which is what a beamformer is put before.")
        reference = BehindBeamformer(denoiser.backend, beamforming)
        frame = ChannelsEngine.test_frame(reference.manifest)
        answer = reference.run(frame)
        provenance = denoiser.manifest.provenance | {"denoiser_sha256": reference.digest}
        manifest = msgspec.structs.replace(reference.manifest, self_test=selftest.record(answer), provenance=provenance)

        model = onnx.load(source)
        nodes = Nodes("beamformer/")
        iq = beamformed(Tensor(nodes, ChannelsManifest.input_name), beamforming)
        for name in (A2AManifest.input_name, BEAMFORMED):
            nodes.add("Identity", iq, output=name)
        graph = helper.make_graph(
            [*nodes.nodes, *model.graph.node],
            model.graph.name,
            [helper.make_tensor_value_info(ChannelsManifest.input_name, TensorProto.FLOAT, frame.shape)],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, values.shape) for name, values in answer.items()],
            [*nodes.constants, *model.graph.initializer],
        )
        model.graph.CopyFrom(graph)
        return write_if_equivalent(model, manifest, reference.run, output)
