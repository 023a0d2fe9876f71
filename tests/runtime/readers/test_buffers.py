"""A frame's memory is reused, but never while any view of it is alive."""

import numpy as np

from usct_edge.runtime.readers.buffers import MIN_BYTES, frame_buffer


def test_memory_is_reused_only_after_its_last_view_is_freed():
    views = [
        lambda buffer: buffer[8:].view(np.float32).reshape(-1, 2).T,
        lambda buffer: np.ndarray((100, 10), np.int16, buffer)[3],
        lambda buffer: np.asarray(buffer.data[:64]),
    ]
    for view_of in views:
        buffer = frame_buffer(MIN_BYTES)
        view, address = view_of(buffer), buffer.ctypes.data
        del buffer
        others = [frame_buffer(MIN_BYTES) for _ in range(3)]
        assert not any(np.may_share_memory(view, other) for other in others)
        del view
        assert frame_buffer(MIN_BYTES).ctypes.data == address
