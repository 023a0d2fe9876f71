"""Writers of a map, with its uncertainty and grid, as NumPy and MATLAB files."""

from typing import IO, Any

import numpy as np

from usct_edge.runtime.engines.outcome import Served
from usct_edge.runtime.models.mux import uncertainty
from usct_edge.runtime.models.mux.image import map_grid
from usct_edge.runtime.models.mux.result import Result
from usct_edge.runtime.writers.array import save_mat


def write_npz(stream: IO[bytes], served: Served) -> None:
    """Write one result as an .npz file. `sos` and any `uncertainty_m_s` are (rows, columns), in m/s."""
    np.savez(stream, **_arrays(served))


def write_mat(stream: IO[bytes], served: Served) -> None:
    """Write one result as a .mat file, with the same arrays as `write_npz`."""
    save_mat(stream, _arrays(served))


def _arrays(served: Served) -> dict[str, Any]:
    result = served.result
    assert isinstance(result, Result)
    arrays = {"sos": result.sos, "frame": served.ticket.number, **map_grid(result.geometry).as_arrays()}
    return arrays if result.uncertainty_m_s is None else arrays | {uncertainty.OUTPUT: result.uncertainty_m_s}
