"""Which NVIDIA GPU is here, asked of the driver itself: a plain install has no CUDA package to ask."""

import ctypes
import sys

import msgspec

CAPABILITY_ATTRIBUTES = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


class Gpu(msgspec.Struct, frozen=True):
    name: str
    capability: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability[0]}.{self.capability[1]})"


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def driver_cuda_version() -> tuple[int, int] | None:
    """Return the newest CUDA that the driver supports, or None if there is no driver."""
    driver, version = _driver(), ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def find_gpu() -> Gpu | None:
    """The first device that CUDA_VISIBLE_DEVICES leaves, which is the one that engines use."""
    if (driver := _driver()) is None:
        return None
    device, major, minor, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), CAPABILITY_ATTRIBUTES[0], device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), CAPABILITY_ATTRIBUTES[1], device)
    )
    return None if failed else Gpu(name.value.decode(), (major.value, minor.value))
