"""Memory for incoming frames. It is reused, because mapping fresh pages takes longer than reading a frame into them."""

import weakref
from collections import deque
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

MIN_BYTES = 4_000_000  # The system's allocator reuses smaller blocks by itself.
MAX_BYTES = 64_000_000  # Larger blocks are not kept, so that one huge frame holds no memory afterwards.


@lru_cache(maxsize=3)  # Channel data has three sizes: as it is read, in single precision, and as an image.
def _spare_blocks(size: int) -> deque[NDArray[np.uint8]]:
    return deque(maxlen=2)


def frame_buffer(size: int) -> NDArray[np.uint8]:
    """Return `size` uninitialised bytes. They are reused only after this array and all its views have been freed."""
    if not MIN_BYTES <= size <= MAX_BYTES:
        return np.empty(size, np.uint8)
    spare = _spare_blocks(size)
    try:
        block = spare.pop()
    except IndexError:
        block = np.empty(size, np.uint8)
    # A view's base is the first array that does not rest on another array, so every view keeps this one alive.
    buffer = np.frombuffer(block.data, np.uint8)
    weakref.finalize(buffer, spare.append, block)
    return buffer
