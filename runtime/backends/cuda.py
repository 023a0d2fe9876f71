"""CUDA memory and one stream on the primary context, which TensorRT and PyTorch also use."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.errors import UsctError, install_command

# name: (the package that it needs, our module)
BINDINGS = {"cuda-bindings": ("cuda.bindings", "cuda_bindings"), "pycuda": ("pycuda", "cuda_pycuda")}


class Cuda(ABC):
    """Everything but `close` is called inside `current()`. Failures raise."""

    stream: int

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Make the context current on this thread, and put back what was there."""

    @abstractmethod
    def allocate(self, shape: tuple[int, ...]) -> tuple[NDArray[np.float32], int]:
        """A page-locked array and the address of its twin on the device. Both last until `close`."""

    @abstractmethod
    def upload(self, host: NDArray[np.float32], device: int) -> None:
        """Queue a copy on the stream."""

    @abstractmethod
    def download(self, host: NDArray[np.float32], device: int) -> None:
        """Queue a copy on the stream."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def record(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """The cheapest call that queues the same work as `enqueue`. It ends the one recorded before."""

    @abstractmethod
    def close(self) -> None: ...


def is_installed(package: str) -> bool:
    try:
        return find_spec(package) is not None
    except ModuleNotFoundError:  # its parent is missing too
        return False


def installed_bindings() -> list[str]:
    return [name for name, (package, _) in BINDINGS.items() if is_installed(package)]


def open_cuda(binding: str = "auto") -> Cuda:
    """`auto` takes the first of the BINDINGS that is installed."""
    if binding not in ("auto", *BINDINGS):
        raise UsctError(f"There is no CUDA binding named {binding!r}. Choose auto, {' or '.join(BINDINGS)}.")
    usable = [name for name in installed_bindings() if binding in ("auto", name)]
    if not usable:
        extra = "pycuda" if binding == "pycuda" else "tensorrt"
        wanted = " or ".join(BINDINGS) if binding == "auto" else binding
        raise UsctError(f"A plan needs {wanted}, which is not installed. Run: {install_command(extra)}")
    return import_module(f"{__package__}.{BINDINGS[usable[0]][1]}").Binding()
