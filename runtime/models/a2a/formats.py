"""Writers of denoised IQ, with its B-mode and grid, as NumPy and MATLAB files."""

from typing import IO, Any

import numpy as np

from usct_edge.runtime.engines.outcome import Served
from usct_edge.runtime.models.a2a.result import Result
from usct_edge.runtime.writers.array import save_mat

MAX_CINE_BYTES = 1 << 29  # the limit on the IQ that one clip buffers in memory


def write_npz(stream: IO[bytes], served: Served) -> None:
    """Write one result as an .npz file, with `iq` of shape (N, H, W) and `bmode_db` of shape (H, W)."""
    np.savez(stream, **_arrays(served), **_grid(served))


def write_mat(stream: IO[bytes], served: Served) -> None:
    """Write one result as a .mat file, with `iq` of shape (H, W, N) and `bmode_db` of shape (H, W)."""
    save_mat(stream, _for_matlab(served) | _grid(served))


class MatCine:
    """A clip writer for one .mat file. Each per-frame array gets a last axis for the frames."""

    def __init__(self, stream: IO[bytes], first: Served) -> None:
        self.stream = stream
        self.grid = _grid(first)
        self.frames = list[dict[str, Any]]()

    def add(self, served: Served) -> bool:
        """Buffer a frame, and return whether there is room for another."""
        self.frames.append(
            _for_matlab(served) | ({} if served.frame.time_s is None else {"time_s": served.frame.time_s})
        )
        return len(self.frames) * served.result.array.nbytes < MAX_CINE_BYTES

    def finish(self) -> None:
        """Write all the buffered frames to the stream."""
        # The frames are stacked in column-major order, which is how MATLAB stores arrays.
        arrays = {name: np.array([np.transpose(each[name]) for each in self.frames]).T for name in self.frames[0]}
        self.frames.clear()
        save_mat(self.stream, arrays | self.grid)


def _arrays(served: Served) -> dict[str, Any]:
    assert isinstance(served.result, Result)
    return {
        "iq": served.result.iq,
        "bmode_db": served.result.bmode,
        "reference": served.result.reference,
        "frame": served.ticket.number,
    }


def _for_matlab(served: Served) -> dict[str, Any]:
    return _arrays(served) | {"iq": served.result.array.transpose(1, 2, 0)}


def _grid(served: Served) -> dict[str, Any]:
    return served.frame.grid.as_arrays() if served.frame.grid else {}
