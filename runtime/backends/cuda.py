"""CUDA memory and one stream on the primary context, which TensorRT and PyTorch also use."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.errors import UsctError, install_command
from usct_edge.runtime.installs import bindings_remedy

# name: (the package that it needs, our module)
BINDINGS = {"cuda-bindings": ("cuda.bindings", "cuda_bindings"), "pycuda": ("pycuda", "cuda_pycuda")}


class Buffer(NamedTuple):
    host: NDArray[np.float32]  # page-locked
    device: int  # the address of its twin on the GPU or, if it is mapped, of the same memory
    is_mapped: bool


class Cuda(ABC):
    """Everything but `close` is called inside `current()`. Failures raise."""

    stream: int
    is_integrated: bool  # The GPU shares the CPU's memory, as on a Jetson, and can map it.

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Make the context current on this thread, and put back what was there."""

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], mapped: bool = False) -> Buffer:
        """Return memory that lasts until `close`. The GPU reads and writes a mapped buffer in place."""

    @abstractmethod
    def upload(self, buffer: Buffer) -> None:
        """Queue a copy on the stream."""

    @abstractmethod
    def download(self, buffer: Buffer) -> None:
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
        remedy = f"Run: {install_command('pycuda')}" if binding == "pycuda" else bindings_remedy()
        wanted = " or ".join(BINDINGS) if binding == "auto" else binding
        raise UsctError(f"A plan needs {wanted}, which is not installed. {remedy}")
    return import_module(f"{__package__}.{BINDINGS[usable[0]][1]}").Binding()
