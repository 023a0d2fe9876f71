"""Building a TensorRT plan from ONNX. The network is strongly typed, so every version uses the file's precisions."""

import logging
from pathlib import Path
from typing import Any

import msgspec

from usct_edge.export.criteria.base import Shapes
from usct_edge.export.equivalence import Difference, require_equivalence
from usct_edge.export.tensorrt.graph_check import PlanGraph
from usct_edge.runtime.backends import graphs
from usct_edge.runtime.backends.tensorrt import TensorRtBackend
from usct_edge.runtime.backends.tensorrt_package import Package, builder_package, logger, started
from usct_edge.runtime.core import gpu
from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.core.files import atomic_path, atomic_write
from usct_edge.runtime.core.manifest import FORMAT_VERSION, PlanManifest, plan_manifest_path, sha256
from usct_edge.runtime.engines import selftest
from usct_edge.runtime.models.loading import engine_on, open_backend

MIN_WORKSPACE_MB = 1024
WORKSPACE_TENSORS = 12  # TensorRT's fused regions keep about this many tensors of the largest size alive at once.


def export_plan(
    model: Path,
    output: Path,
    package: Package | None = None,
    workspace_mb: int | None = None,
    timing_cache: Path | None = None,
    largest: tuple[int, ...] | None = None,
    fixed_weights: bool = False,
    binding: str = "auto",
) -> tuple[PlanManifest[Any], Difference | None]:
    """Write a plan and its manifest. Return the manifest, and the difference from ONNX Runtime (None with no GPU).

    `largest` is the largest (N, H, W) that a denoiser's plan takes, and it sets the default workspace. The adaptable
    weights become inputs of the plan, unless `fixed_weights` is set.
    """
    package, trt = builder_package(package)
    local_gpu = gpu.find_gpu()
    with engine_on(open_backend(model, "cpu")) as source:
        # The self-test record in a file from an earlier release may lack a sample of Q. The source has just passed the
        # rest of its self-test, so its own output supplies the missing sample.
        self_test = selftest.record(source.outputs(source.test_frame(source.manifest))) | source.manifest.self_test
        if fixed_weights and not source.manifest.adaptable:
            raise UsctError("This model takes no updates, so its weights are already fixed. Leave out --fixed-weights.")
        adaptable = {} if fixed_weights else source.manifest.adaptable
        described = msgspec.structs.replace(source.manifest, self_test=self_test, adaptable=adaptable)
        graph = PlanGraph(graphs.parsed(model.read_bytes()), described, largest).require_valid()
        workspace_mb = workspace_mb or default_workspace_mb(graph)
        shapes = graph.shapes
        logging.getLogger(__name__).warning("Building the plan. On a GPU this can take minutes.")
        plan = build(trt, graph.model.SerializeToString(), workspace_mb, timing_cache, local_gpu is not None, shapes)
        manifest = PlanManifest(
            FORMAT_VERSION,
            sha256(plan),
            source.backend.digest,
            package,
            trt.__version__,
            local_gpu,
            described,
            shapes and shapes.largest,
        )
        difference = None
        if local_gpu is not None:
            with engine_on(TensorRtBackend(plan, manifest, "the new plan", binding)) as engine:
                difference = require_equivalence(source.outputs, engine.outputs, source.manifest)
    with atomic_path(plan_manifest_path(output)) as manifest_path:
        manifest_path.write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
        atomic_write(output, plan)
    return manifest, difference


def default_workspace_mb(graph: PlanGraph) -> int:
    """Return the default workspace limit in MiB. A plan allocates only what its layers need."""
    largest_bytes = 4 * max(tensor.volume for tensor in graph.view.known.values())
    return max(MIN_WORKSPACE_MB, WORKSPACE_TENSORS * largest_bytes >> 20)


def build(
    trt: Any, model: bytes, workspace_mb: int, timing_cache: Path | None, for_this_gpu: bool, shapes: Shapes | None
) -> bytes:
    """Build and return a serialised plan from a serialised ONNX model, and update the timing cache if there is one.

    `trt` is the TensorRT module. `for_this_gpu` makes TensorRT-RTX target the GPU in this machine.
    """
    log = logger(trt)
    builder = started(trt, trt.Builder)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse(model):
        errors = "; ".join(parser.get_error(n).desc() for n in range(parser.num_errors))
        raise UsctError(f"TensorRT {trt.__version__} cannot parse the model: {errors}. Run the ONNX file instead.")
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_mb << 20)
    if shapes is not None:
        profile = builder.create_optimization_profile()
        profile.set_shape(network.get_input(0).name, *shapes)
        config.add_optimization_profile(profile)
    # With TF32's 10-bit mantissa, the rounding error of the direct wave would hide the echoes.
    config.clear_flag(trt.BuilderFlag.TF32)
    if for_this_gpu and hasattr(trt, "ComputeCapability"):  # TensorRT-RTX otherwise leaves out older GPUs.
        config.num_compute_capabilities = 1
        if not config.set_compute_capability(trt.ComputeCapability.CURRENT, 0):
            raise UsctError(f"TensorRT-RTX does not support this GPU: {log.take()}. Use the tensorrt package.")
    timings = timing_cache.read_bytes() if timing_cache is not None and timing_cache.exists() else b""
    wrong_cache = UsctError(f"{timing_cache} is not a timing cache of this GPU and TensorRT. Name another file.")
    cache = config.create_timing_cache(timings) if timing_cache is not None else None
    if timing_cache is not None and (cache is None or not config.set_timing_cache(cache, False)):
        raise wrong_cache
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise UsctError(
            f"TensorRT {trt.__version__} could not build the plan: {log.take()}. Try a larger --workspace-mb."
        )
    if timing_cache is not None:
        updated = bytes(config.get_timing_cache().serialize())
        if not updated.startswith(timings[:4]):  # TensorRT-RTX accepts any file, which would be overwritten.
            raise wrong_cache
        atomic_write(timing_cache, updated)
    return bytes(plan)
