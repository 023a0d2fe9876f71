"""ONNX to a TensorRT plan. The network is strongly typed, so precision is the ONNX file's, in every version."""

from pathlib import Path
from typing import Any

import msgspec

from usct_edge.export.equivalence import require_equivalence
from usct_edge.runtime import gpu
from usct_edge.runtime.backends.onnx import OnnxBackend
from usct_edge.runtime.backends.tensorrt import TensorRtBackend
from usct_edge.runtime.backends.tensorrt_package import Package, builder_package, logger
from usct_edge.runtime.engine import Engine
from usct_edge.runtime.errors import UsctError
from usct_edge.runtime.files import whole, write_whole
from usct_edge.runtime.manifest import FORMAT_VERSION, PlanManifest, plan_manifest_path, sha256


def export_plan(
    model: Path,
    output: Path,
    package: Package | None = None,
    workspace_mb: int = 1024,
    timing_cache: Path | None = None,
) -> tuple[PlanManifest, float | None]:
    """Write a plan and its manifest. With a GPU, also return its largest difference from ONNX Runtime, in m/s."""
    package, trt = builder_package(package)
    here = gpu.find_gpu()
    with Engine(OnnxBackend(model, "cpu")) as source:
        plan = build(trt, model.read_bytes(), workspace_mb, timing_cache, for_this_gpu=here is not None)
        manifest = PlanManifest(
            FORMAT_VERSION, sha256(plan), source.backend.digest, package, trt.__version__, here, source.manifest
        )
        difference = None
        if here is not None:
            with Engine(TensorRtBackend(plan, manifest, "the new plan")) as engine:
                difference = require_equivalence(source.outputs, engine.outputs, source.geometry)
    with whole(plan_manifest_path(output)) as beside:
        beside.write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
        write_whole(output, plan)
    return manifest, difference


def build(trt: Any, model: bytes, workspace_mb: int, timing_cache: Path | None, for_this_gpu: bool) -> bytes:
    log = logger(trt)
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse(model):
        errors = "; ".join(parser.get_error(n).desc() for n in range(parser.num_errors))
        raise UsctError(f"TensorRT {trt.__version__} cannot parse the model: {errors}. Run the ONNX file instead.")
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_mb << 20)
    # TF32's ten bits would bury the echoes under the direct wave's rounding.
    config.clear_flag(trt.BuilderFlag.TF32)
    if for_this_gpu and hasattr(trt, "ComputeCapability"):  # TensorRT-RTX otherwise leaves out older GPUs.
        config.num_compute_capabilities = 1
        if not config.set_compute_capability(trt.ComputeCapability.CURRENT, 0):
            raise UsctError(f"TensorRT-RTX does not support this GPU: {log.take()}. Use the tensorrt package.")
    timings = timing_cache.read_bytes() if timing_cache is not None and timing_cache.exists() else b""
    foreign = UsctError(f"{timing_cache} is not a timing cache of this GPU and TensorRT. Delete it, or name another.")
    cache = config.create_timing_cache(timings) if timing_cache is not None else None
    if timing_cache is not None and (cache is None or not config.set_timing_cache(cache, False)):
        raise foreign
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise UsctError(
            f"TensorRT {trt.__version__} could not build the plan: {log.take()}. Try a larger --workspace-mb."
        )
    if timing_cache is not None:
        updated = bytes(config.get_timing_cache().serialize())
        if not updated.startswith(timings[:4]):  # TensorRT-RTX accepts any file at all, which would then be lost.
            raise foreign
        write_whole(timing_cache, updated)
    return bytes(plan)
