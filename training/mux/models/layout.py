"""The grids on which the `edge` model works, all set by the pulse's wavelength."""

import math

import numpy as np
from numpy.typing import NDArray

from usct_edge.runtime.models.mux.geometry import TISSUE_M_S, Geometry

MM_PER_US = TISSUE_M_S * 1e-3
SHALLOW_CELLS = 16


def interpolation(wanted: NDArray[np.float64], known: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return linear interpolation weights, (known, wanted). Points beyond the ends take the end values."""
    return np.stack([np.interp(wanted, known, unit) for unit in np.eye(len(known))])


def centres(extent_mm: float, cells: int) -> NDArray[np.float64]:
    """Return the centres of `cells` equal cells that span 0 to `extent_mm`."""
    return (np.arange(cells) + 0.5) * extent_mm / cells


class Layout:
    """The image grid, with cells about a wavelength wide, and the receiver groups, with a slightly larger pitch."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.rows, self.columns = (
            2 * max(4, math.ceil(extent / geometry.wavelength_mm / 2))
            for extent in (geometry.depth_mm, geometry.width_mm)
        )
        self.cell_mm = geometry.depth_mm / self.rows
        echoes = [geometry.paths[path] for path in geometry.echo_paths]
        reach_mm = (min(path.start_us for path in echoes) + geometry.duration_us) * MM_PER_US / 2
        self.echo_rows = min(self.rows, 2 * math.ceil(reach_mm / self.cell_mm / 2))
        self.shallow_rows = min(self.echo_rows, SHALLOW_CELLS)

        x_mm = geometry.receiver_x_mm
        groups = min(len(x_mm), 1 + math.ceil((x_mm[-1] - x_mm[0]) / (1.25 * geometry.wavelength_mm)))
        self.pooling = interpolation(x_mm, np.interp(np.linspace(0, len(x_mm) - 1, groups), range(len(x_mm)), x_mm))
        self.pooling /= self.pooling.sum(1, keepdims=True)  # (group, receiver)
        self.group_x_mm = self.pooling @ x_mm
        self.offset_mm = self.group_x_mm[:, None] - geometry.source_x_mm  # (group, source)
