"""A frame of any real type into a single-precision buffer."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

SHARED_FROM = 1 << 20  # samples
MOST_THREADS = 8  # A frame's operators are too small to gain from more.
LOOKED_UP_AT_ONCE = 1 << 16  # NumPy widens the indices to 64 bits, and this many of those stay in the CPU's cache.


def threads() -> int:
    """Return how many threads to use. Libraries count the host's cores, however few of them this process may use."""
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, MOST_THREADS)


def fill(buffer: NDArray[np.float32], frame: NDArray[Any]) -> None:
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
    if frame.dtype == np.float16:
        # NumPy's own cast is slow on echoes, most of which are subnormal in half precision.
        bits, flat = frame.ravel().view(np.uint16), into.reshape(-1)
        for start in range(0, len(bits), LOOKED_UP_AT_ONCE):
            part = slice(start, start + LOOKED_UP_AT_ONCE)
            _every_half().take(bits[part], out=flat[part], mode="wrap")
        return
    # A value past single precision becomes infinite, which the engine sees in the outputs and rescales.
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        np.copyto(into, frame, casting="unsafe")


@cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """One pool for each process, as threads do not survive a fork."""
    return ThreadPoolExecutor(threads())


@cache
def _every_half() -> NDArray[np.float32]:
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
