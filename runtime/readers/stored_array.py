"""An array whose elements lie one after another in a file, read one frame at a time in any axis order."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.readers.array_like import Verifiable
from usct_edge.runtime.readers.buffers import frame_buffer
from usct_edge.runtime.readers.byte_sources import ByteSource
from usct_edge.runtime.readers.npy import Header

BATCH_BYTES = 128_000_000  # Interleaved frames are gathered in batches of this size, one pass over the array for each.
BLOCK_BYTES = 1 << 20  # the size of one read during that pass
MIN_SKIPPED_BYTES = 1 << 15  # It is faster to read through a shorter gap than to seek over it.


class StoredArray(Verifiable):
    """The array that `header` describes, whose first element is at the byte `offset` of `source`."""

    def __init__(self, source: ByteSource, offset: int, header: Header) -> None:
        self.source = source
        self.offset = offset
        self.shape, self.is_fortran, self.dtype = header
        self._sizes = self.shape[::-1] if self.is_fortran else self.shape  # from the slowest axis to the fastest
        self._batch: tuple[tuple[int, int], NDArray[Any]] | None = None  # (axis, first frame), and the frames

    def verify(self) -> None:
        if self.dtype.hasobject:
            raise ValueError("it holds Python objects, and not numbers")
        self.source.verify()

    def __getitem__(self, index: Any) -> NDArray[Any]:
        parts = [] if index is ... else list(index) if isinstance(index, tuple) else [index]
        parts += [slice(None)] * (len(self.shape) - len(parts))
        if self.is_fortran:
            parts.reverse()
        self.verify()
        axis = next((n for n, part in enumerate(parts) if not isinstance(part, slice) and self._sizes[n] > 1), None)
        if axis is None:
            values = self._read(self._sizes, 0)
        else:
            frame = self._frame(axis, range(self._sizes[axis])[parts.pop(axis)])
            values = frame.reshape(self._sizes[:axis] + self._sizes[axis + 1 :])
        self.verify()  # The file may have changed during the read.
        values = np.asarray(values[tuple(parts)])
        return values.T if self.is_fortran else values

    def _frame(self, axis: int, number: int) -> NDArray[Any]:
        """Return the elements at one index of a stored axis, as (slower axes, faster axes)."""
        rows, count, run = math.prod(self._sizes[:axis]), self._sizes[axis], math.prod(self._sizes[axis + 1 :])
        if rows == 1:
            return self._read((1, run), number * run)
        per_batch = max(1, BATCH_BYTES // max(1, rows * run * self.dtype.itemsize))
        first = number - number % per_batch
        if self._batch is None or self._batch[0] != (axis, first):
            self._batch = None  # This frees the old batch before the new one is allocated.
            self._batch = (axis, first), self._gather(rows, count, run, first, min(per_batch, count - first))
        return self._batch[1][number - first].copy()

    def _gather(self, rows: int, count: int, run: int, first: int, length: int) -> NDArray[Any]:
        """Return `length` frames from `first` as (frame, row, run), where the storage is (row, count, run)."""
        batch = np.empty((length, rows, run), self.dtype)
        run_bytes = max(1, run * self.dtype.itemsize)
        if (count - length) * run_bytes >= MIN_SKIPPED_BYTES or count * run_bytes > BLOCK_BYTES:
            for row in range(rows):
                batch[:, row] = self._read((length, run), (row * count + first) * run)
            return batch
        step = BLOCK_BYTES // (count * run_bytes)
        for row in range(0, rows, step):
            block = self._read((min(step, rows - row), count, run), row * count * run)
            batch[:, row : row + step] = block[:, first : first + length].swapaxes(0, 1)
        return batch

    def _read(self, shape: tuple[int, ...], first_element: int) -> NDArray[Any]:
        content = frame_buffer(math.prod(shape) * self.dtype.itemsize)
        self.source.fill(content.data, self.offset + first_element * self.dtype.itemsize)
        return np.ndarray(shape, self.dtype, content)
