"""`Cuda` on NVIDIA's cuda-bindings, with graph replay."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from cuda.bindings import driver

from usct_edge.runtime.backends.cuda import Buffer, Cuda
from usct_edge.runtime.core.errors import UsctError


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """Call a CUDA driver function, and return its result if it has one. Raises UsctError on an error status."""
    status, *result = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise UsctError(f"{function.__name__} failed with {status.name}. Check the GPU with nvidia-smi, then restart.")
    return result[0] if result else None


class Binding(Cuda):
    """CUDA through the cuda-bindings driver API. `record` captures a CUDA graph."""

    def __init__(self) -> None:
        call(driver.cuInit, 0)
        self.device = call(driver.cuDeviceGet, 0)
        kinds = driver.CUdevice_attribute
        needed = kinds.CU_DEVICE_ATTRIBUTE_INTEGRATED, kinds.CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY
        self.is_integrated = all(call(driver.cuDeviceGetAttribute, kind, self.device) for kind in needed)
        self.context = call(driver.cuDevicePrimaryCtxRetain, self.device)
        self.owned = ExitStack()
        self.recorded = ExitStack()
        try:
            with self.current():
                self.stream = int(call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        except UsctError:
            self.close()
            raise
        self.owned.callback(call, driver.cuStreamDestroy, self.stream)

    @contextmanager
    def current(self) -> Iterator[None]:
        call(driver.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            call(driver.cuCtxPopCurrent)

    def allocate(self, shape: tuple[int, ...], mapped: bool = False) -> Buffer:
        count = math.prod(shape)
        host = call(driver.cuMemHostAlloc, 4 * count, driver.CU_MEMHOSTALLOC_DEVICEMAP if mapped else 0)
        self.owned.callback(call, driver.cuMemFreeHost, host)
        if mapped:
            device = call(driver.cuMemHostGetDevicePointer, host, 0)
        else:
            device = call(driver.cuMemAlloc, 4 * count)
            self.owned.callback(call, driver.cuMemFree, device)
        array = np.ctypeslib.as_array((ctypes.c_float * count).from_address(int(host))).reshape(shape)
        return Buffer(array, int(device), mapped)

    def upload(self, buffer: Buffer) -> None:
        call(driver.cuMemcpyHtoDAsync, buffer.device, buffer.host.ctypes.data, buffer.host.nbytes, self.stream)

    def download(self, buffer: Buffer) -> None:
        call(driver.cuMemcpyDtoHAsync, buffer.host.ctypes.data, buffer.device, buffer.host.nbytes, self.stream)

    def synchronize(self) -> None:
        call(driver.cuStreamSynchronize, self.stream)

    def record(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        self.recorded.close()
        # The capture is thread-local, so that a trainer in another thread can keep using CUDA.
        call(driver.cuStreamBeginCapture, self.stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueue()
        finally:
            graph = call(driver.cuStreamEndCapture, self.stream)
            self.recorded.callback(call, driver.cuGraphDestroy, graph)
        replay = call(driver.cuGraphInstantiate, graph, 0)
        self.recorded.callback(call, driver.cuGraphExecDestroy, replay)
        return lambda: call(driver.cuGraphLaunch, replay, self.stream)

    def close(self) -> None:
        try:
            with self.current(), self.owned:
                self.recorded.close()
        finally:
            call(driver.cuDevicePrimaryCtxRelease, self.device)
