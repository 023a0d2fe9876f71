"""The model's own array, as .npy, and named arrays for MATLAB."""

from typing import IO, Any

from usct_edge.runtime.engines.outcome import Served
from usct_edge.runtime.readers import npy

MAT_TITLE = b"MATLAB 5.0 MAT-file, from usct-edge".ljust(116)  # in place of SciPy's, which holds the time


def write(stream: IO[bytes], served: Served) -> None:
    stream.writelines(npy.parts(served.result.array))


def save_mat(stream: IO[bytes], arrays: dict[str, Any]) -> None:
    from scipy.io import savemat

    savemat(stream, arrays)
    stream.seek(0)
    stream.write(MAT_TITLE)
