"""NVIDIA GPU detection. It calls the driver directly, because a plain install has no CUDA package."""

import ctypes
import sys

import msgspec

CAPABILITY_ATTRIBUTES = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


class Gpu(msgspec.Struct, frozen=True):
    """A GPU's name and compute capability (major, minor)."""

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
    """Return the newest CUDA version (major, minor) that the driver supports, or None if there is no driver."""
    driver = _driver()
    version = ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def find_gpu() -> Gpu | None:
    """Return the GPU that engines use, which is the first one that CUDA_VISIBLE_DEVICES allows, or None."""
    if (driver := _driver()) is None:
        return None
    device = ctypes.c_int()
    major = ctypes.c_int()
    minor = ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), CAPABILITY_ATTRIBUTES[0], device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), CAPABILITY_ATTRIBUTES[1], device)
    )
    return None if failed else Gpu(name.value.decode(), (major.value, minor.value))
