"""`Cuda` on PyCUDA, which has no CUDA graphs.

`pycuda.autoinit` is avoided, because it creates a context that is separate from TensorRT's.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from pycuda import driver

from usct_edge.runtime.backends.cuda import Buffer, Cuda
from usct_edge.runtime.core.errors import UsctError

NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING, which PyCUDA does not name


@contextmanager
def _as_usct_error() -> Iterator[None]:
    try:
        yield
    except driver.Error as error:
        raise UsctError(f"{error}. Check the GPU with nvidia-smi, then restart.") from error


class Binding(Cuda):
    """CUDA through PyCUDA. `record` returns its argument unchanged."""

    def __init__(self) -> None:
        with _as_usct_error():
            driver.init()
            device = driver.Device(0)
            kinds = driver.device_attribute
            self.is_integrated = all(map(device.get_attribute, (kinds.INTEGRATED, kinds.CAN_MAP_HOST_MEMORY)))
            self.context = device.retain_primary_context()
        self.owned = ExitStack()
        with self.current():
            self.queue = driver.Stream(NON_BLOCKING)
        self.stream = self.queue.handle

    @contextmanager
    def current(self) -> Iterator[None]:
        with _as_usct_error():
            self.context.push()
            try:
                yield
            finally:
                driver.Context.pop()

    def allocate(self, shape: tuple[int, ...], mapped: bool = False) -> Buffer:
        host = driver.pagelocked_empty(shape, np.float32, mem_flags=driver.host_alloc_flags.DEVICEMAP if mapped else 0)
        self.owned.callback(host.base.free)
        if mapped:
            return Buffer(host, host.base.get_device_pointer(), mapped)
        device = driver.mem_alloc(host.nbytes)
        self.owned.callback(device.free)
        return Buffer(host, int(device), mapped)

    def upload(self, buffer: Buffer) -> None:
        driver.memcpy_htod_async(buffer.device, buffer.host, self.queue)

    def download(self, buffer: Buffer) -> None:
        driver.memcpy_dtoh_async(buffer.host, buffer.device, self.queue)

    def synchronize(self) -> None:
        self.queue.synchronize()

    def record(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        return enqueue

    def close(self) -> None:
        with self.current():
            self.owned.close()
            del self.queue
        del self.context  # PyCUDA releases the primary context with its last reference.
