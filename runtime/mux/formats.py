"""A map with its uncertainty and its grid, for NumPy and MATLAB."""

from typing import IO, Any

import numpy as np

from usct_edge.runtime.formats.array import save_mat
from usct_edge.runtime.job import Job
from usct_edge.runtime.mux import uncertainty
from usct_edge.runtime.mux.image import map_grid
from usct_edge.runtime.mux.result import Result


def write_npz(stream: IO[bytes], job: Job) -> None:
    np.savez(stream, **_arrays(job))


def write_mat(stream: IO[bytes], job: Job) -> None:
    save_mat(stream, _arrays(job))


def _arrays(job: Job) -> dict[str, Any]:
    result = job.result
    assert isinstance(result, Result)
    arrays = {"sos": result.sos, "frame": job.number, **map_grid(result.geometry).as_arrays()}
    return arrays if result.uncertainty_m_s is None else arrays | {uncertainty.OUTPUT: result.uncertainty_m_s}
