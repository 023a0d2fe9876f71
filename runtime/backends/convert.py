"""Conversion of a frame of any real dtype into an FP32 buffer."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.threads import in_parallel

PARALLEL_MIN_SAMPLES = 1 << 20
LOOKUP_BATCH = 1 << 16  # NumPy widens the indices to 64 bits, and this many of those stay in the CPU's cache.


def fill(buffer: NDArray[np.float32], frame: NDArray[Any]) -> None:
    """Copy a frame into a contiguous FP32 buffer of the same size. A large frame is copied by several threads."""
    target = buffer.reshape(frame.shape)
    if frame.size < PARALLEL_MIN_SAMPLES:
        _copy(target, frame)
        return
    # One core cannot saturate the memory bandwidth, and the back end's threads are idle during the copy.
    in_parallel(lambda part, parts: _copy(np.array_split(target, parts)[part], np.array_split(frame, parts)[part]))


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
def _fp16_table() -> NDArray[np.float32]:
    """Return the FP32 value of every FP16 bit pattern."""
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
