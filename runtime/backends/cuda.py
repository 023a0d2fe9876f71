"""CUDA memory and one stream on the primary context, which TensorRT and PyTorch also use."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Buffer(NamedTuple):
    """A pinned host array and its address on the GPU."""

    host: NDArray[np.float32]  # page-locked
    device: int  # the address of the GPU copy or, if the buffer is mapped, of the host memory itself
    is_mapped: bool


class Cuda(ABC):
    """The CUDA operations that a plan needs. A failed operation raises an exception.

    Call every other method but `close` inside `current()`.
    """

    stream: int
    is_integrated: bool  # The GPU shares the CPU's memory, as on a Jetson, and can map it.

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Make the context current on this thread, and restore the previous context on exit."""

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], mapped: bool = False) -> Buffer:
        """Return an FP32 buffer that lasts until `close`. The GPU reads and writes a mapped buffer in place."""

    @abstractmethod
    def upload(self, buffer: Buffer) -> None:
        """Queue a host-to-device copy on the stream."""

    @abstractmethod
    def download(self, buffer: Buffer) -> None:
        """Queue a device-to-host copy on the stream."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until all work on the stream has finished."""

    @abstractmethod
    def record(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Return the fastest function that queues the same work as `enqueue`, such as a CUDA graph launch.

        The function that the previous call returned becomes invalid.
        """

    @abstractmethod
    def close(self) -> None:
        """Free the buffers and the stream, and release the context."""
