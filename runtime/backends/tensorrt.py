"""A TensorRT plan, with buffers allocated once and a frame's whole work replayed as one CUDA graph."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime import gpu
from usct_edge.runtime.backends import cuda
from usct_edge.runtime.backends.base import NO_GPU_REMEDY, Backend
from usct_edge.runtime.backends.convert import fill
from usct_edge.runtime.backends.tensorrt_package import import_package, logger
from usct_edge.runtime.errors import UsctError, reading
from usct_edge.runtime.manifest import INPUT_NAME, PlanManifest, decode, plan_manifest_path, sha256

REBUILD = "Build it on this machine with: usct-edge export tensorrt"
RTX_REMEDY = "TensorRT-RTX runs on RTX cards only. For any other GPU, install TensorRT and build the plan with that."


def read_plan(path: Path) -> tuple[bytes, PlanManifest]:
    beside = plan_manifest_path(path)
    with reading(path, "a plan"):
        plan = path.read_bytes()
    if not beside.exists():
        raise UsctError(f"{path} has no manifest: {beside.name} should lie beside it. Copy both files. {REBUILD}")
    with reading(beside, "a plan's manifest", REBUILD):
        manifest = decode(beside.read_bytes(), PlanManifest, beside)
    if sha256(plan) != manifest.plan_sha256:
        raise UsctError(f"{path} is damaged, or is not the plan that {beside.name} describes. {REBUILD}")
    return plan, manifest


class TensorRtBackend(Backend):
    def __init__(self, plan: bytes, manifest: PlanManifest, label: str, binding: str = "auto") -> None:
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
        self.log = logger(trt)
        self.runtime = self.engine = self.context = None
        self.buffers: dict[str, tuple[NDArray[np.float32], int]] = {}
        self.cuda = cuda.open_cuda(binding)
        try:
            with self.cuda.current():
                self._prepare(trt, plan, label)
        except BaseException:
            self.close()
            raise

    def run(self, frame: NDArray[Any]) -> dict[str, NDArray[np.float32]]:
        fill(self.buffers[INPUT_NAME][0], frame)
        with self.cuda.current():
            try:
                self.replay()
            finally:
                self.cuda.synchronize()  # also after a failure, so that no copy outlives this call
        return {name: host.copy() for name, (host, _) in self.buffers.items() if name != INPUT_NAME}

    def close(self) -> None:
        try:
            with self.cuda.current():
                self.cuda.synchronize()
                # Each of these must go before the one that made it.
                self.context = None
                self.engine = None
                self.runtime = None
        finally:
            self.buffers = {}
            self.cuda.close()

    def _prepare(self, trt: Any, plan: bytes, label: str) -> None:
        remedy = REBUILD if trt.__name__ != "tensorrt_rtx" else RTX_REMEDY
        self.runtime = self._checked(trt.Runtime(self.log), "start")
        self.engine = self._checked(self.runtime.deserialize_cuda_engine(plan), f"load {label}", remedy)
        self.context = self._checked(self.engine.create_execution_context(), f"set up {label}", "Free some GPU memory.")
        for name in map(self.engine.get_tensor_name, range(self.engine.num_io_tensors)):
            is_input = self.engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            shape = tuple(self.engine.get_tensor_shape(name))
            if self.engine.get_tensor_dtype(name) != trt.DataType.FLOAT or is_input != (name == INPUT_NAME):
                raise UsctError(f"{label} has a tensor {name} that no usct-edge model has. {REBUILD}")
            self.buffers[name] = self.cuda.allocate(shape)
            self._checked(self.context.set_tensor_address(name, self.buffers[name][1]), f"bind {name}")
        self.buffers[INPUT_NAME][0].fill(0)
        self._enqueue()  # TensorRT sets itself up on the first call, which a graph must not capture.
        self.cuda.synchronize()
        self.replay = self.cuda.record(self._enqueue)

    def _enqueue(self) -> None:
        assert self.context is not None
        self.cuda.upload(*self.buffers[INPUT_NAME])
        self._checked(self.context.execute_async_v3(self.cuda.stream), "run the plan")
        for name, buffers in self.buffers.items():
            if name != INPUT_NAME:
                self.cuda.download(*buffers)

    def _checked(self, result: Any, action: str, remedy: str = "Check the GPU with nvidia-smi, then restart.") -> Any:
        if result is None or result is False:
            raise UsctError(f"TensorRT could not {action}: {self.log.take()}. {remedy}")
        return result
