"""A TensorRT plan, with buffers allocated once and a frame's whole work replayed as one CUDA graph."""

import logging
import math
import threading
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime import gpu
from usct_edge.runtime.backends import cuda
from usct_edge.runtime.backends.base import NO_GPU_REMEDY, Backend
from usct_edge.runtime.backends.convert import fill
from usct_edge.runtime.backends.tensorrt_package import import_package, logger
from usct_edge.runtime.errors import FrameError, UsctError, reading
from usct_edge.runtime.manifest import Manifest, PlanManifest, decode, plan_manifest_path, sha256
from usct_edge.runtime.models import any_manifest

REBUILD = "Build it on this machine with: usct-edge export tensorrt"
RTX_HINT = ". TensorRT-RTX runs on RTX cards only: for any other GPU, install TensorRT first."

# Loading or freeing a plan can synchronise the whole device, which breaks a capture in any thread, whatever its mode.
_NO_CAPTURE_MEANWHILE = threading.RLock()


def open_plan(path: Path, device: str, binding: str) -> "TensorRtBackend":
    if device == "cpu":
        raise UsctError(f"{path} is a TensorRT plan, which cannot run on the CPU. Run the ONNX file instead.")
    return TensorRtBackend(*read_plan(path), str(path), binding)


def read_plan(path: Path) -> tuple[bytes, PlanManifest[Any]]:
    beside = plan_manifest_path(path)
    with reading(path, "a plan"):
        plan = path.read_bytes()
    if not beside.exists():
        raise UsctError(f"{path} has no manifest: {beside.name} should lie beside it. Copy both files. {REBUILD}")
    with reading(beside, "a plan's manifest", REBUILD):
        manifest = decode(beside.read_bytes(), PlanManifest[any_manifest()], beside)  # type: ignore[misc]
    if sha256(plan) != manifest.plan_sha256:
        raise UsctError(f"{path} is damaged, or is not the plan that {beside.name} describes. {REBUILD}")
    return plan, manifest


class TensorRtBackend(Backend):
    def __init__(self, plan: bytes, manifest: PlanManifest[Any], label: str, binding: str = "auto") -> None:
        # All of this comes before TensorRT sees the plan: with no driver, it can crash the process.
        here = gpu.find_gpu()
        if here is None:
            raise UsctError(f"{label} needs an NVIDIA GPU, and none was found. {NO_GPU_REMEDY}, or run the ONNX file.")
        if manifest.gpu not in (None, here):
            raise UsctError(f"{label} was built for {manifest.gpu}, but this GPU is {here}. {REBUILD}")
        trt = import_package(manifest.tensorrt_package)
        if trt.__version__ != manifest.tensorrt_version:
            raise UsctError(
                f"{label} was built by {manifest.tensorrt_package} {manifest.tensorrt_version}, "
                f"but {trt.__version__} is installed. {REBUILD}"
            )
        self.manifest, self.digest = manifest.model, manifest.plan_sha256
        self.name = f"{manifest.tensorrt_package} {trt.__version__} on {here}"
        self.log, self._made_from = logger(trt), (plan, manifest, label, binding)
        self.runtime = self.engine = self.settings = self.context = None
        self.buffers: dict[str, tuple[NDArray[np.float32], int]] = {}
        self.views: dict[str, tuple[NDArray[np.float32], int]] = {}  # the parts that a frame of this shape fills
        self.shape: tuple[int, ...] | None = None
        self.cuda = cuda.open_cuda(binding)
        try:
            with _NO_CAPTURE_MEANWHILE, self.cuda.current():
                self._prepare(trt, plan, manifest, label)
        except BaseException:
            self.close()
            raise

    def run(self, frame: NDArray[Any]) -> dict[str, NDArray[np.float32]]:
        shape = self.shape_for(frame)
        if any(size > most for size, most in zip(shape, self.largest, strict=True)):
            raise FrameError(
                f"The frame's shape is {shape[:3]}, but this plan takes at most {self.largest[:3]}. "
                "Build it again with a larger --largest."
            )
        with self.cuda.current():
            try:
                if shape != self.shape:
                    self._record(shape)
                fill(self.views[self.manifest.input_name][0], frame)
                self.replay()
            finally:
                self.cuda.synchronize()  # also after a failure, so that no copy outlives this call
        return {name: host.copy() for name, (host, _) in self.views.items() if name != self.manifest.input_name}

    def updated(self, manifest: Manifest) -> "TensorRtBackend":
        """The adaptable weights are inputs of the plan, so it is neither built nor refitted: only loaded once more."""
        plan, described, label, binding = self._made_from
        return TensorRtBackend(plan, msgspec.structs.replace(described, model=manifest), label, binding)

    def close(self) -> None:
        with _NO_CAPTURE_MEANWHILE, closing(self.cuda), self.cuda.current():
            try:
                self.cuda.synchronize()
            finally:
                # Each of these must go before the one that made it.
                self.context = None
                self.settings = None
                self.engine = None
                self.runtime = None
                self.buffers, self.views = {}, {}

    def _prepare(self, trt: Any, plan: bytes, manifest: PlanManifest[Any], label: str) -> None:
        remedy = REBUILD + (RTX_HINT if manifest.tensorrt_package == "tensorrt_rtx" else "")
        self.runtime = self._checked(trt.Runtime(self.log), "start")
        self.engine = self._checked(self.runtime.deserialize_cuda_engine(plan), f"load {label}", remedy)
        if manifest.tensorrt_package == "tensorrt_rtx":
            # It compiles faster kernels as it runs, which a graph of ours would never use, so it makes its own.
            self.settings = self.engine.create_runtime_config()
            self.settings.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        self.context = self.engine.create_execution_context(*filter(None, [self.settings]))
        self._checked(self.context, f"set up {label}", "Free some GPU memory.")
        names = [self.engine.get_tensor_name(n) for n in range(self.engine.num_io_tensors)]
        inputs = {name for name in names if self.engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT}
        foreign = {name for name in names if self.engine.get_tensor_dtype(name) != trt.DataType.FLOAT}
        if foreign := foreign | (inputs ^ {self.manifest.input_name, *self.manifest.adaptable}):
            raise UsctError(f"{label} and its manifest disagree on the tensor {min(foreign)}. {REBUILD}")
        self.names = [name for name in names if name not in self.manifest.adaptable]
        self.input_shape = tuple(self.engine.get_tensor_shape(self.manifest.input_name))
        self.largest = manifest.largest_input or self.input_shape
        weights = self.manifest.adaptable
        for name, shape in (self._shapes(self.largest) | {name: weights[name].shape for name in weights}).items():
            self.buffers[name] = self.cuda.allocate(shape)
            self._checked(self.context.set_tensor_address(name, self.buffers[name][1]), f"bind {name}")
        for name, tensor in weights.items():
            self.buffers[name][0][...] = tensor.values
            self.cuda.upload(*self.buffers[name])

    def _shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        assert self.context is not None
        self._checked(self.context.set_input_shape(self.manifest.input_name, shape), f"take a frame of shape {shape}")
        return {name: tuple(self.context.get_tensor_shape(name)) for name in self.names}

    def _record(self, shape: tuple[int, ...]) -> None:
        """A graph holds for one shape, and only until the context is given another."""
        self.shape = None
        for name, part in self._shapes(shape).items():
            host, device = self.buffers[name]
            self.views[name] = host.ravel()[: math.prod(part)].reshape(part), device
        self.views[self.manifest.input_name][0].fill(0)
        self._enqueue()  # TensorRT sets itself up on the first call with a shape, which a graph must not capture.
        self.cuda.synchronize()
        self.replay, self.shape = self._enqueue, shape
        if self.settings is None:
            try:
                with _NO_CAPTURE_MEANWHILE:
                    self.replay = self.cuda.record(self._enqueue)
            except UsctError as error:  # Not every plan can be captured. One that has just run is none the worse.
                logging.getLogger(__name__).warning("Running with no CUDA graph, and so a little slower. %s", error)

    def _enqueue(self) -> None:
        assert self.context is not None
        self.cuda.upload(*self.views[self.manifest.input_name])
        self._checked(self.context.execute_async_v3(self.cuda.stream), "run the plan")
        for name, buffers in self.views.items():
            if name != self.manifest.input_name:
                self.cuda.download(*buffers)

    def _checked(self, result: Any, action: str, remedy: str = "Check the GPU with nvidia-smi, then restart.") -> Any:
        if result is None or result is False:
            raise UsctError(f"TensorRT could not {action}: {self.log.take()}. {remedy}")
        return result
