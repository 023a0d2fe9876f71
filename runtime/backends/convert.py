"""Conversion of a frame of any real dtype into an FP32 buffer."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

PARALLEL_MIN_SAMPLES = 1 << 20
MAX_THREADS = 8  # A frame's operators are too small to gain from more.
LOOKUP_BATCH = 1 << 16  # NumPy widens the indices to 64 bits, and this many of those stay in the CPU's cache.


def threads() -> int:
    """Return the number of threads to use. Libraries would count all host cores, even those this process cannot use."""
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, MAX_THREADS)


def fill(buffer: NDArray[np.float32], frame: NDArray[Any]) -> None:
    """Copy a frame into a contiguous FP32 buffer of the same size. A large frame is copied by several threads."""
    target = buffer.reshape(frame.shape)
    if frame.size < PARALLEL_MIN_SAMPLES:
        _copy(target, frame)
        return
    # One core cannot saturate the memory bandwidth, and the back end's threads are idle during the copy.
    own_part, *other_parts = zip(np.array_split(target, threads()), np.array_split(frame, threads()), strict=True)
    futures = [_thread_pool(os.getpid()).submit(_copy, *part) for part in other_parts]
    _copy(*own_part)
    for future in futures:
        future.result()


def _copy(target: NDArray[np.float32], frame: NDArray[Any]) -> None:
    if frame.dtype == np.float16:
        # NumPy's cast is slow on echoes, because most of their samples are subnormal in FP16.
        bits = frame.ravel().view(np.uint16)
        flat = target.reshape(-1)
        for start in range(0, len(bits), LOOKUP_BATCH):
            part = slice(start, start + LOOKUP_BATCH)
            _fp16_table().take(bits[part], out=flat[part], mode="wrap")
        return
    # A value beyond the FP32 range becomes infinite. The engine sees that in the outputs, and rescales the frame.
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        np.copyto(target, frame, casting="unsafe")


@cache
def _thread_pool(process: int) -> ThreadPoolExecutor:
    """Return one pool for each process ID, because threads do not survive a fork."""
    return ThreadPoolExecutor(threads())


@cache
def _fp16_table() -> NDArray[np.float32]:
    """Return the FP32 value of every FP16 bit pattern."""
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
