"""The TensorRT back end: a set of weights on a plan that is loaded once, however many sets there are."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.backends.base import NO_GPU_REMEDY, Backend, BackendOptions
from usct_edge.runtime.backends.loaded_plan import REBUILD, LoadedPlan
from usct_edge.runtime.backends.tensorrt_package import import_package
from usct_edge.runtime.core import gpu
from usct_edge.runtime.core.errors import UsctError, reading
from usct_edge.runtime.core.manifest import (
    Manifest,
    ManifestType,
    PlanManifest,
    decode_plan_manifest,
    plan_manifest_path,
    sha256,
)


def open_plan(path: Path, options: BackendOptions) -> "TensorRtBackend":
    """Open a TensorRT plan on the GPU. Raises UsctError if `options` asks for the CPU."""
    if options.device == "cpu":
        raise UsctError(f"{path} is a TensorRT plan, which cannot run on the CPU. Run the ONNX file instead.")
    return TensorRtBackend(*read_plan(path, options.manifest_type), str(path), options.binding)


def read_plan(path: Path, manifest_type: ManifestType) -> tuple[bytes, PlanManifest[Any]]:
    """Return a plan's bytes and its manifest. Raises UsctError if either is missing or their hashes differ."""
    sidecar = plan_manifest_path(path)
    with reading(path, "a plan"):
        plan = path.read_bytes()
    if not sidecar.exists():
        raise UsctError(f"{path} has no manifest: {sidecar.name} should lie beside it. Copy both files. {REBUILD}")
    with reading(sidecar, "a plan's manifest", REBUILD):
        manifest = decode_plan_manifest(sidecar.read_bytes(), manifest_type, sidecar)
    if sha256(plan) != manifest.plan_sha256:
        raise UsctError(f"{path} is damaged, or is not the plan that {sidecar.name} describes. {REBUILD}")
    return plan, manifest


class TensorRtBackend(Backend):
    """A back end that runs one set of weights on a shared `LoadedPlan`."""

    def __init__(self, plan: bytes, manifest: PlanManifest[Any], label: str, binding: str = "auto") -> None:
        # These checks come before TensorRT sees the plan, because with no driver TensorRT can crash the process.
        local_gpu = gpu.find_gpu()
        if local_gpu is None:
            raise UsctError(f"{label} needs an NVIDIA GPU, and none was found. {NO_GPU_REMEDY}, or run the ONNX file.")
        if manifest.gpu not in (None, local_gpu):
            raise UsctError(f"{label} was built for {manifest.gpu}, but this GPU is {local_gpu}. {REBUILD}")
        trt = import_package(manifest.tensorrt_package)
        if trt.__version__ != manifest.tensorrt_version:
            raise UsctError(
                f"{label} was built by {manifest.tensorrt_package} {manifest.tensorrt_version}, "
                f"but {trt.__version__} is installed. {REBUILD}"
            )
        self.manifest = manifest.model
        self.digest = manifest.plan_sha256
        self.name = f"{manifest.tensorrt_package} {trt.__version__} on {local_gpu}"
        self.plan = LoadedPlan(trt, plan, manifest, label, binding)
        self.input_shape = self.plan.input_shape

    def run(self, frame: NDArray[Any]) -> dict[str, NDArray[np.float32]]:
        return self.plan.run(frame, self.shape_for(frame), self.manifest.adaptable)

    def updated(self, manifest: Manifest) -> "TensorRtBackend":
        """Return a back end that shares this one's plan.

        The adaptable weights are inputs of the plan, so nothing is built, refitted, loaded or allocated.
        """
        other = copy.copy(self)
        other.manifest = manifest
        self.plan.retain()
        return other

    def close(self) -> None:
        self.plan.release()
