"""Writers of denoised IQ, with its B-mode and grid, as NumPy and MATLAB files."""

from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from usct_edge.runtime.engines.outcome import Served
from usct_edge.runtime.models.a2a.result import Result
from usct_edge.runtime.writers.array import save_mat
from usct_edge.runtime.writers.clip import Clip, Record


def write_npz(stream: IO[bytes], served: Served) -> None:
    """Write one result as an .npz file, with `iq` of shape (N, H, W) and `bmode_db` of shape (H, W)."""
    np.savez(stream, **_arrays(served), **_grid(served))


def write_mat(stream: IO[bytes], served: Served) -> None:
    """Write one result as a .mat file, with `iq` of shape (H, W, N) and `bmode_db` of shape (H, W)."""
    save_mat(stream, _for_matlab(served) | _grid(served))


class MatCine(Clip):
    """One .mat file, in which each array of a frame gets a last axis for the frames."""

    max_bytes = 1 << 29  # The whole clip is in memory while it is assembled.

    def record(self, served: Served) -> Record:
        times = {} if served.frame.time_s is None else {"time_s": served.frame.time_s}
        return {"arrays": _for_matlab(served) | times, "grid": _grid(served)}

    @staticmethod
    def assemble(stream: IO[bytes], records: Iterator[Record]) -> None:
        frames = list(records)
        grid, names = frames[0]["grid"], list(frames[0]["arrays"])
        # The frames are stacked in column-major order, which is how MATLAB stores arrays.
        arrays = {name: np.array([np.transpose(each["arrays"][name]) for each in frames]).T for name in names}
        frames.clear()
        save_mat(stream, arrays | grid)


def _arrays(served: Served) -> dict[str, Any]:
    assert isinstance(served.result, Result)
    gain_db = served.result.depth_gain_db
    return {
        **({} if gain_db is None else {"depth_gain_db": gain_db[:, 0]}),
        "iq": served.result.iq,
        "bmode_db": served.result.bmode,
        "reference": served.result.reference,
        "frame": served.ticket.number,
    }


def _for_matlab(served: Served) -> dict[str, Any]:
    return _arrays(served) | {"iq": served.result.array.transpose(1, 2, 0)}


def _grid(served: Served) -> dict[str, Any]:
    return served.frame.grid.as_arrays() if served.frame.grid else {}
