"""Writers of raw arrays: a result as .npy, and named arrays as a MATLAB file."""

from typing import IO, Any

from usct_edge.runtime.engines.outcome import Served
from usct_edge.runtime.readers import npy

MAT_TITLE = b"MATLAB 5.0 MAT-file, from usct-edge".ljust(116)  # replaces SciPy's header, which has a timestamp


def write(stream: IO[bytes], served: Served) -> None:
    """Write the result's array as .npy."""
    stream.writelines(npy.parts(served.result.array))


def save_mat(stream: IO[bytes], arrays: dict[str, Any]) -> None:
    """Write named arrays as a MATLAB version 5 file with no timestamp. The stream must be seekable."""
    from scipy.io import savemat

    savemat(stream, arrays)
    stream.seek(0)
    stream.write(MAT_TITLE)
