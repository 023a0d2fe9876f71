"""CUDA memory and one stream on the primary context, which TensorRT and PyTorch also use."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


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
