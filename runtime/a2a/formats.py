"""Denoised IQ with its B-mode and grid, for NumPy and MATLAB."""

from typing import IO, Any

import numpy as np

from usct_edge.runtime.a2a.result import Result
from usct_edge.runtime.formats.array import save_mat
from usct_edge.runtime.job import Job

MOST_CINE_BYTES = 1 << 29  # of IQ, which waits in memory


def write_npz(stream: IO[bytes], job: Job) -> None:
    np.savez(stream, **_arrays(job), **_grid(job))


def write_mat(stream: IO[bytes], job: Job) -> None:
    save_mat(stream, _for_matlab(job) | _grid(job))


class MatCine:
    """Each array has the frames along one more axis, at its end."""

    def __init__(self, stream: IO[bytes], first: Job) -> None:
        self.stream, self.grid, self.frames = stream, _grid(first), list[dict[str, Any]]()

    def add(self, job: Job) -> bool:
        self.frames.append(_for_matlab(job) | ({} if job.time_s is None else {"time_s": job.time_s}))
        return len(self.frames) * job.result.array.nbytes < MOST_CINE_BYTES

    def finish(self) -> None:
        # Stacked as MATLAB keeps them, first axis fastest.
        arrays = {name: np.array([np.transpose(each[name]) for each in self.frames]).T for name in self.frames[0]}
        self.frames.clear()
        save_mat(self.stream, arrays | self.grid)


def _arrays(job: Job) -> dict[str, Any]:
    assert isinstance(job.result, Result)
    return {"iq": job.result.iq, "bmode_db": job.result.bmode, "reference": job.result.reference, "frame": job.number}


def _for_matlab(job: Job) -> dict[str, Any]:
    return _arrays(job) | {"iq": job.result.array.transpose(1, 2, 0)}


def _grid(job: Job) -> dict[str, Any]:
    return job.grid.as_arrays() if job.grid else {}
