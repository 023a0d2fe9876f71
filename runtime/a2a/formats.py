"""Denoised IQ with its B-mode and grid, for NumPy and MATLAB."""

from typing import IO, Any

import numpy as np

from usct_edge.runtime.job import Job


def write_npz(stream: IO[bytes], job: Job) -> None:
    np.savez(stream, **_arrays(job))


def write_mat(stream: IO[bytes], job: Job) -> None:
    from scipy.io import savemat

    savemat(stream, _arrays(job) | {"iq": job.result.array.transpose(1, 2, 0)})


def _arrays(job: Job) -> dict[str, Any]:
    return {"iq": job.result.array, "bmode_db": job.image.values} | (job.grid.as_arrays() if job.grid else {})
