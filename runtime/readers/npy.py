"""Reading and writing of .npy data on streams that cannot seek, with as few copies as possible."""

import io
import math
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.core.errors import FrameError
from usct_edge.runtime.core.faults import Code
from usct_edge.runtime.readers.buffers import frame_buffer

MAX_BYTES = 300_000_000  # the size limit of one frame that arrives in a stream
LONGEST_HEADER = 10_012  # bytes: NumPy's header limit, plus the magic string and length before the header


class Header(NamedTuple):
    """The header of an .npy array."""

    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        """The size of the data that follows the header."""
        return math.prod(self.shape) * self.dtype.itemsize

    def array(self, content: Any) -> NDArray[Any]:
        """Return a view of the buffer `content` as the array that this header describes."""
        return np.ndarray(self.shape, self.dtype, content, order="F" if self.fortran_order else "C")


def read_header(stream: IO[bytes]) -> Header:
    """Read an .npy header, and leave the stream at the start of the data."""
    is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
    return Header(
        *(np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0)(stream)
    )


def frame_header(stream: IO[bytes]) -> Header:
    """Read a frame's .npy header. Raises FrameError unless it describes a non-empty numeric array."""
    try:
        header = read_header(stream)
    except Exception as error:  # NumPy passes on whatever its parsers raise.
        raise FrameError(
            Code.UNREADABLE, f"The frame is not in .npy form ({str(error)[:200]}).", "Send what np.save writes."
        ) from error
    if header.dtype.kind not in "fiuc" or min(header.shape, default=0) < 1:
        raise FrameError(
            Code.WRONG_TYPE,
            f"The frame holds {header.dtype} values, of shape {header.shape}.",
            "Send an array of numbers.",
        )
    return header


def too_large(size: int) -> FrameError:
    """Return the error for a frame of `size` bytes that exceeds MAX_BYTES."""
    return FrameError(
        Code.TOO_LARGE, f"The frame has {size:,} bytes or more, and the limit is {MAX_BYTES:,}.", "Run it from a file."
    )


def read_values(stream: Any, header: Header) -> NDArray[Any]:
    """Read the array that follows `header`. Raises FrameError if it is too large or truncated."""
    if header.nbytes > MAX_BYTES:
        raise too_large(header.nbytes)
    content = frame_buffer(header.nbytes)
    filled = 0
    while filled < len(content):
        if not (count := stream.readinto(content.data[filled:])):
            raise FrameError(
                Code.UNREADABLE,
                f"The frame is cut short, at {filled:,} of its {len(content):,} bytes.",
                "Send it again.",
            )
        filled += count
    return header.array(content)


def array_in(content: NDArray[np.uint8]) -> NDArray[Any]:
    """Return a view of the array in the .npy bytes `content`.

    Raises FrameError if the length of the data differs from what the header states.
    """
    header = frame_header(start := io.BytesIO(content[:LONGEST_HEADER].tobytes()))
    if len(values := content[start.tell() :]) != header.nbytes:
        raise FrameError(
            Code.UNREADABLE,
            f"The frame's header announces {header.nbytes:,} bytes, but {len(values):,} came.",
            "Send one whole frame.",
        )
    return header.array(values)


def parts(array: NDArray[Any]) -> list[memoryview]:
    """Return an array's .npy header and data as two buffers. A C-contiguous array is not copied."""
    array = np.ascontiguousarray(array)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    return [header.getbuffer(), array.reshape(-1).view(np.uint8).data]
