"""A frame of any real type into a single-precision buffer."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.backends.session import open_session, threads

SHARED_FROM = 1 << 20  # samples

# An ONNX model of one Cast node, from float16 x to float32 y. It uses the processor's own instruction, and is
# over ten times as fast as NumPy on echoes, most of which are subnormal in half precision.
WIDEN = bytes.fromhex(
    "08083a440a170a01781201792204436173742a090a02746f1801a001021205776964656e5a100a017812"
    "0b0a09080a12050a0312016e62100a0179120b0a09080112050a0312016e42040a001012"
)


def fill(buffer: NDArray[np.float32], frame: NDArray[Any]) -> None:
    if frame.dtype == np.float16:
        binding = _widener().io_binding()
        binding.bind_cpu_input("x", frame.ravel())
        binding.bind_output("y", "cpu", 0, np.float32, [buffer.size], buffer.ctypes.data)
        _widener().run_with_iobinding(binding)
        return
    into = buffer.reshape(frame.shape)
    if frame.size < SHARED_FROM:
        _copy(into, frame)
        return
    # One core cannot fill the memory's bandwidth, and the back end's threads are idle meanwhile.
    mine, *others = zip(np.array_split(into, threads()), np.array_split(frame, threads()), strict=True)
    helping = [_helpers(os.getpid()).submit(_copy, *part) for part in others]
    _copy(*mine)
    for part in helping:
        part.result()


def _copy(into: NDArray[np.float32], frame: NDArray[Any]) -> None:
    # A value past single precision becomes infinite, which the engine sees in the outputs and rescales.
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        np.copyto(into, frame, casting="unsafe")


@cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """One pool for each process, as threads do not survive a fork."""
    return ThreadPoolExecutor(threads())


@cache
def _widener() -> Any:
    return open_session(WIDEN)
