"""The part of `pycuda.driver` that the engine uses. The real one needs the NVIDIA driver even to be imported."""

import math
import sys
from types import SimpleNamespace

import numpy as np

from tests.support.doubles.device import DeviceError


def install(monkeypatch, device):
    class Context:
        def __init__(self):
            device.retained += 1

        def __del__(self):
            device.retained -= 1

        def push(self):
            device.push(+1)

        @staticmethod
        def pop():
            device.push(-1)

    class Stream:
        def __init__(self, flags=0):
            self.handle = device.create_stream()

        def __del__(self):
            device.streams.pop(getattr(self, "handle", None), None)

        def synchronize(self):
            device.synchronize(self.handle)

    class Allocation:
        def __init__(self, table, size, shape=(), mappable=False):
            self.table, self.address = table, device.allocate(table, size, mappable)
            self.__array_interface__ = {"data": (self.address, False), "shape": shape, "typestr": "<f4", "version": 3}

        def __int__(self):
            return self.address

        def get_device_pointer(self):
            return device.device_pointer(self.address)

        def free(self):
            device.free(self.table, self.address)

    driver = SimpleNamespace(
        Error=DeviceError,
        Context=Context,
        Stream=Stream,
        Device=lambda number: SimpleNamespace(
            retain_primary_context=Context, get_attribute={18: device.integrated, 19: 1}.get
        ),
        device_attribute=SimpleNamespace(INTEGRATED=18, CAN_MAP_HOST_MEMORY=19),
        host_alloc_flags=SimpleNamespace(DEVICEMAP=2),
        init=lambda: None,
        pagelocked_empty=lambda shape, dtype, mem_flags=0: np.asarray(
            Allocation(device.pinned, 4 * math.prod(shape), shape, mem_flags & 2)
        ),
        mem_alloc=lambda size: Allocation(device.memory, size),
        memcpy_htod_async=lambda dest, src, stream: device.copy(
            (device.memory, dest), (device.pinned, src.ctypes.data), src.nbytes, stream.handle
        ),
        memcpy_dtoh_async=lambda dest, src, stream: device.copy(
            (device.pinned, dest.ctypes.data), (device.memory, src), dest.nbytes, stream.handle
        ),
    )
    monkeypatch.setitem(sys.modules, "pycuda", SimpleNamespace(driver=driver))
    # Our module is imported afresh over this driver, and forgotten afterwards.
    ours = "usct_edge.runtime.backends.cuda_pycuda"
    monkeypatch.setitem(sys.modules, ours, None)
    del sys.modules[ours]
