"""Stand-ins for a GPU, its two Python bindings and TensorRT, to drive the engine's logic where there is none."""

import sys

from tests.support.doubles import cuda_bindings, pycuda, tensorrt
from tests.support.doubles.device import Device
from usct_edge.runtime.backends import installs
from usct_edge.runtime.core import gpu

GPU = gpu.Gpu("Imaginary GPU", (8, 7))


def install(monkeypatch, integrated=False):
    """Until the test ends, this machine has a GPU, TensorRT and both bindings. Returns the device."""
    device = Device(integrated)
    monkeypatch.setattr(gpu, "find_gpu", lambda: GPU)
    monkeypatch.setattr(installs, "is_installed", lambda package: package in ("tensorrt", "cuda.bindings", "pycuda"))
    monkeypatch.setattr(tensorrt, "_device", device)
    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)
    cuda_bindings.install(monkeypatch, device)
    pycuda.install(monkeypatch, device)
    return device
