"""A TensorRT plan on the GPU, with buffers allocated once and a frame's whole work replayed as one CUDA graph."""

import logging
import math
import threading
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.backends import cuda
from usct_edge.runtime.backends.bindings import open_cuda
from usct_edge.runtime.backends.convert import fill
from usct_edge.runtime.backends.tensorrt_package import logger, started
from usct_edge.runtime.core.errors import FrameError, UsctError
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.core.manifest import PlanManifest, Tensor

REBUILD = "Build it on this machine with: usct-edge export tensorrt"
RTX_HINT = ". TensorRT-RTX runs on RTX cards only: for any other GPU, install TensorRT first."

# Loading or freeing a plan can synchronise the whole device, which breaks a capture in any thread, whatever its mode.
_CAPTURE_LOCK = threading.RLock()


class LoadedPlan:
    """A deserialised plan with one execution context, scratch memory and buffers, which all sets of weights share.

    Frames run one at a time. The plan starts with one reference, and is freed when the last one is released.
    """

    input_shape: tuple[int, ...]  # as the plan declares it, with -1 where frames may differ
    largest: tuple[int, ...]

    def __init__(self, trt: Any, plan: bytes, manifest: PlanManifest[Any], label: str, binding: str) -> None:
        self.input_name = manifest.model.input_name
        self.log = logger(trt)
        self.runtime = self.engine = self.settings = self.context = None
        self.buffers: dict[str, cuda.Buffer] = {}
        self.views: dict[str, cuda.Buffer] = {}  # the part of each buffer that the current input shape uses
        self.shape: tuple[int, ...] | None = None
        self.weights: Mapping[str, Tensor] | None = None  # the weights that are on the GPU
        # The lock is re-entrant, because the garbage collector may release an unclosed engine during a frame.
        self.lock = threading.RLock()
        self.references = 1
        self.cuda = open_cuda(binding)
        try:
            with _CAPTURE_LOCK, self.cuda.current():
                self._deserialize(trt, plan, manifest, label)
                self._allocate(trt, manifest, label)
        except BaseException:
            self.release()
            raise

    def run(
        self, frame: NDArray[Any], shape: tuple[int, ...], weights: Mapping[str, Tensor]
    ) -> dict[str, NDArray[np.float32]]:
        """Run a frame of any real dtype as an input of `shape`, with `weights`.

        The caller owns the returned outputs.
        """
        if any(size > most for size, most in zip(shape, self.largest, strict=True)):
            raise FrameError(
                Code.TOO_LARGE,
                f"The frame's shape is {shape[:3]}, but this plan takes at most {self.largest[:3]}.",
                "Build it again with a larger --largest.",
            )
        with self.lock, self.cuda.current():
            on_gpu = self.weights
            self.weights = None  # After a failure, it is unknown which weights are on the GPU.
            try:
                if weights is not on_gpu:
                    self._upload(weights)
                if shape != self.shape:
                    self._record(shape)
                fill(self.views[self.input_name].host, frame)
                self.replay()
            finally:
                self.cuda.synchronize()  # also after a failure, so that no copy outlives this call
            self.weights = weights
            return {name: view.host.copy() for name, view in self.views.items() if name != self.input_name}

    def retain(self) -> None:
        """Add a reference to the plan."""
        with self.lock:
            self.references += 1

    def release(self) -> None:
        """Remove a reference, and free the plan if that was the last one."""
        with self.lock:
            self.references -= 1
            if self.references:
                return
        with _CAPTURE_LOCK, closing(self.cuda), self.cuda.current():
            try:
                self.cuda.synchronize()
            finally:
                # Each object must be destroyed before the object that created it.
                self.context = None
                self.settings = None
                self.engine = None
                self.runtime = None
                self.buffers = {}
                self.views = {}

    def _deserialize(self, trt: Any, plan: bytes, manifest: PlanManifest[Any], label: str) -> None:
        remedy = REBUILD + (RTX_HINT if manifest.tensorrt_package == "tensorrt_rtx" else "")
        self.runtime = started(trt, trt.Runtime)
        self.engine = self._checked(self.runtime.deserialize_cuda_engine(plan), f"load {label}", remedy)
        if manifest.tensorrt_package == "tensorrt_rtx":
            # TensorRT-RTX compiles faster kernels as it runs. Our CUDA graph would miss them, so it captures its own.
            self.settings = self.engine.create_runtime_config()
            self.settings.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        self.context = self.engine.create_execution_context(*filter(None, [self.settings]))
        self._checked(self.context, f"set up {label}", "Free some GPU memory.")

    def _allocate(self, trt: Any, manifest: PlanManifest[Any], label: str) -> None:
        assert self.engine is not None and self.context is not None
        names = [self.engine.get_tensor_name(n) for n in range(self.engine.num_io_tensors)]
        weights = manifest.model.adaptable
        inputs = {name for name in names if self.engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT}
        mismatched = {name for name in names if self.engine.get_tensor_dtype(name) != trt.DataType.FLOAT}
        if mismatched := mismatched | (inputs ^ {self.input_name, *weights}):
            raise UsctError(f"{label} and its manifest disagree on the tensor {min(mismatched)}. {REBUILD}")
        self.names = [name for name in names if name not in weights]
        self.input_shape = tuple(self.engine.get_tensor_shape(self.input_name))
        self.largest = manifest.largest_input or self.input_shape
        for name, shape in self._shapes(self.largest).items():
            self.buffers[name] = self.cuda.allocate(shape, mapped=self.cuda.is_integrated)
        # A Jetson's GPU does not cache mapped memory, and weights are read over and over.
        for name, tensor in weights.items():
            self.buffers[name] = self.cuda.allocate(tensor.shape)
        for name, buffer in self.buffers.items():
            self._checked(self.context.set_tensor_address(name, buffer.device), f"bind {name}")

    def _upload(self, weights: Mapping[str, Tensor]) -> None:
        """Copy weights to the GPU. Their addresses stay the same, so the recorded graph sees the new values."""
        for name, tensor in weights.items():
            self.buffers[name].host[...] = tensor.values
            self.cuda.upload(self.buffers[name])

    def _shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """Set the context's input shape, and return the resulting shapes of the input and the outputs."""
        assert self.context is not None
        self._checked(self.context.set_input_shape(self.input_name, shape), f"take a frame of shape {shape}")
        return {name: tuple(self.context.get_tensor_shape(name)) for name in self.names}

    def _record(self, shape: tuple[int, ...]) -> None:
        """Record the work for one input shape. A CUDA graph is valid only until the context is given another shape."""
        self.shape = None
        for name, view_shape in self._shapes(shape).items():
            buffer = self.buffers[name]
            self.views[name] = buffer._replace(host=buffer.host.ravel()[: math.prod(view_shape)].reshape(view_shape))
        self.views[self.input_name].host.fill(0)
        self._enqueue()  # TensorRT sets itself up on the first call with a shape, which a graph must not capture.
        self.cuda.synchronize()
        self.replay = self._enqueue
        self.shape = shape
        if self.settings is None:
            try:
                with _CAPTURE_LOCK:
                    self.replay = self.cuda.record(self._enqueue)
            except UsctError as error:  # Some plans cannot be captured. This one has just run, so it still works.
                logging.getLogger(__name__).warning("Running with no CUDA graph, and so a little slower. %s", error)

    def _enqueue(self) -> None:
        assert self.context is not None
        copied = {name: view for name, view in self.views.items() if not view.is_mapped}
        if self.input_name in copied:
            self.cuda.upload(copied.pop(self.input_name))
        self._checked(self.context.execute_async_v3(self.cuda.stream), "run the plan")
        for view in copied.values():
            self.cuda.download(view)

    def _checked(self, result: Any, action: str, remedy: str = "Check the GPU with nvidia-smi, then restart.") -> Any:
        if result is None or result is False:
            raise UsctError(f"TensorRT could not {action}: {self.log.take()}. {remedy}")
        return result
